"""Which sandbox pods the operator makes and deletes, what it tells the trainer, and what the status says."""

from dataclasses import replace

import pytest

from nrl_api.protocol.sandbox_pods import SandboxDemand
from nrl_operator.policy.actions import ActionError, RequestSave
from nrl_operator.policy.node_state import NodeState
from nrl_operator.policy.pod_state import ContainerExit, PodState
from tests.support.common import spec
from tests.support.operator.situations import (
    CLUSTER,
    DELETE,
    HEAD,
    NEW,
    NOW,
    SILENT,
    SUBMIT,
    WORKER,
    after,
    at,
    decide_with,
    ended,
    expect,
    leaving,
    passed,
    run_up,
    training,
)


def pooled(**changes):
    return spec(**{"sandbox": {"size": 2, "imageColumn": "image"}} | changes)


def sandbox(slot, **changes):
    names = {"name": f"s{slot}", "uid": f"u{slot}", "ip": f"10.0.1.{slot}", "node": "s"}
    return replace(WORKER, role="sandbox", slot=slot, scheduled_at=NOW, **names | changes)


def pulling(slot, reason="ImagePullBackOff", **changes):
    return sandbox(slot, ready=False, waiting_reason=reason, problem=f"{reason}: no such image", **changes)


def without_python(slot, **changes):
    failure = ContainerExit(128, "StartError", 'exec: "python3": executable file not found in $PATH')
    return sandbox(slot, ready=False, ended=True, failed_start=failure, problem="it exited", **changes)


def pods(*sandboxes, **changes):
    return {"cluster": CLUSTER, "pods": (HEAD, WORKER, *sandboxes)} | changes


def wanting(**demand):
    return training(sandbox_demand=SandboxDemand(**demand))


def running(**fields):
    starting = passed(after(replace(NEW, spec=spec(sandbox=fields))))
    return run_up(starting, pods=(HEAD, WORKER, *map(sandbox, range(fields["size"]))))


FIRST, SECOND = sandbox(0), sandbox(1)
STARTING = passed(after(replace(NEW, spec=pooled())))
RUNNING = running(size=2, imageColumn="image")
WARM = after(after(replace(RUNNING, **ended("Failed", cause="Crashed"))), **SILENT)
QUEUED = replace(CLUSTER, suspended=True)
OVER_QUOTA = ActionError("Cannot create a sandbox pod: exceeded quota: team", permanent=False)
KEEPING = ended("Succeeded") | {"spec": pooled(keepClusterSeconds=600)}


@pytest.mark.parametrize(
    ("base", "changes", "created", "deleted"),
    [
        (STARTING, pods(), {0: None, 1: None}, []),
        (STARTING, pods(cluster=QUEUED, pods=()), {}, []),
        (STARTING, pods(pods=()), {}, []),
        (RUNNING, pods(FIRST, SECOND), {}, []),
        (RUNNING, pods(SECOND), {0: None}, []),
        (RUNNING, pods(leaving(FIRST), SECOND), {}, []),
        (RUNNING, pods(sandbox(0, ready=False, ended=True), SECOND), {}, ["s0"]),
        (RUNNING, pods(FIRST, SECOND, summary=wanting(discarded=["u1", "gone"])), {}, ["s1"]),
        # A row's image.
        (RUNNING, pods(FIRST, SECOND, summary=wanting(images={1: "a", 7: "b"})), {}, ["s1"]),
        (RUNNING, pods(FIRST, summary=wanting(images={1: "a", 7: "b"})), {1: "a"}, []),
        (RUNNING, pods(FIRST, sandbox(1, row_image="a"), summary=wanting(images={1: "a"})), {}, []),
        (RUNNING, pods(FIRST, sandbox(1, row_image="a"), summary=wanting()), {}, ["s1"]),
        (RUNNING, pods(FIRST, sandbox(1, row_image="a"), **SILENT), {}, []),
        (running(size=2), pods(FIRST, summary=wanting(images={0: "a", 1: "a"})), {1: None}, []),
        (WARM, pods(sandbox(1, row_image="a", ready=False), pulling(0)), {}, ["s1"]),
        # A pod that cannot start is not made again at once.
        (RUNNING, pods(FIRST, without_python(1), now=at(59)), {}, []),
        (RUNNING, pods(FIRST, without_python(1), now=at(60)), {}, ["s1"]),
        # Stopping, a queue, and a cluster that is kept.
        (RUNNING, pods(FIRST, spec=pooled(suspend=True)), {}, []),
        (STARTING, pods(cluster=QUEUED, pods=(leaving(HEAD), FIRST)), {}, []),
        (STARTING, pods(cluster=QUEUED, pods=(FIRST,)), {}, ["s0"]),
        (RUNNING, pods(FIRST, SECOND, **ended("Failed", cause="Crashed")), {}, []),
        (RUNNING, pods(FIRST, SECOND, **KEEPING), {}, ["s0", "s1"]),
    ],
)
def test_pods_to_create_and_to_delete(base, changes, created, deleted):
    action = decide_with(base, **changes).sandboxes
    assert (action.missing_pods if action else {}) == created
    assert [pod.name for pod in (action.surplus_pods if action else ())] == deleted


@pytest.mark.parametrize(
    ("base", "changes", "phase", "action", "words"),
    [
        (STARTING, pods(FIRST, sandbox(1, ready=False)), "Starting", None, "Waiting for sandboxes: 1 of 2 are ready"),
        (STARTING, pods(FIRST, SECOND), "Starting", SUBMIT, "Submitting"),
        (STARTING, pods(FIRST, action_error=OVER_QUOTA), "Pending", None, "exceeded quota: team"),
        (STARTING, pods(pulling(0), pulling(1), now=at(119)), "Starting", None, "sandbox pod s0: ImagePullBackOff"),
        (STARTING, pods(FIRST, pulling(1), now=at(500)), "Starting", None, "sandbox pod s1: ImagePullBackOff"),
        (STARTING, pods(pulling(0), pulling(1), now=at(120)), "Failed", DELETE, "spec.sandbox.image: the image cannot"),
        (STARTING, pods(pulling(0, "InvalidImageName")), "Failed", DELETE, "spec.sandbox.image: the image cannot"),
        (STARTING, pods(without_python(0)), "Failed", DELETE, "spec.sandbox.image: a sandbox's image needs python3"),
        (WARM, pods(FIRST, leaving(SECOND)), "Recovering", SUBMIT, "Submitting"),
        (RUNNING, pods(), "Running", None, "Training"),
        (RUNNING, pods(FIRST, action_error=OVER_QUOTA), "Running", None, "Training. Cannot create a sandbox pod"),
        (RUNNING, pods(FIRST, pulling(1)), "Running", None, "Training. Waiting for the sandbox pod s1: ImagePull"),
    ],
)
def test_status(base, changes, phase, action, words):
    expect(base, changes, phase, action, words)


def test_a_refusal_stays_in_the_status_until_the_pod_exists():
    refused = after(replace(RUNNING, **pods(FIRST), action_error=OVER_QUOTA), action_error=None)
    assert decide_with(refused).status.message == f"Training. {OVER_QUOTA.message}"
    assert decide_with(refused, **pods(FIRST, SECOND)).status.message == "Training"


def test_a_node_that_takes_all_sandboxes_along_does_not_stop_the_run():
    nodes = {"s": NodeState(spot=True, notice="is being reclaimed", noticed_at=NOW)}
    decision = decide_with(RUNNING, nodes=nodes)
    assert decision.status.phase == "Running"
    assert decision.action.pods == (FIRST, SECOND)


def test_a_save_that_is_requested_does_not_keep_a_sandbox_from_being_replaced():
    decision = decide_with(RUNNING, **pods(FIRST), save_request="now")
    assert isinstance(decision.action, RequestSave)
    assert decision.sandboxes.missing_pods == {1: None}


def test_the_roster_is_sent_until_it_has_arrived():
    roster = decide_with(RUNNING).sandboxes.roster
    assert [(pod.slot, pod.uid, pod.address) for pod in roster.ready] == [(0, "u0", "10.0.1.0"), (1, "u1", "10.0.1.1")]
    arrived = replace(RUNNING, summary=training(roster_mark=roster.mark))
    assert decide_with(arrived).sandboxes is None
    replaced = decide_with(arrived, **pods(FIRST, sandbox(1, uid="new"))).sandboxes
    assert [pod.uid for pod in replaced.roster.ready] == ["u0", "new"]


def test_a_run_without_sandboxes_is_told_nothing():
    assert decide_with(run_up(after(NEW))).sandboxes is None


@pytest.mark.parametrize(
    ("other", "pod", "seconds", "final", "words"),
    [
        (FIRST, pulling(1, row_image="a"), 119, False, "no such image"),
        (FIRST, pulling(1, row_image="a"), 120, True, "the image cannot be pulled"),
        (FIRST, without_python(1, row_image="a"), 0, True, "needs python3"),
        (sandbox(0, row_image="a"), pulling(1, row_image="a"), 120, False, "no such image"),
    ],
)
def test_the_roster_says_why_a_rows_image_does_not_come_up(other, pod, seconds, final, words):
    images = {sandbox.slot: "a" for sandbox in (other, pod) if sandbox.row_image}
    decision = decide_with(RUNNING, **pods(other, pod), summary=wanting(images=images), now=at(seconds))
    (problem,) = decision.sandboxes.roster.problems
    assert decision.status.phase == "Running"
    assert (problem.slot, problem.image, problem.final) == (1, "a", final)
    assert words in problem.message


def test_the_messages_of_the_largest_pool_fit_what_the_reporter_and_the_operator_take():
    images = {slot: f"{slot:x<512}" for slot in range(1024)}
    summary = wanting(images=images, discarded=[f"{slot:x<36}" for slot in range(1024)])
    stuck = [replace(pulling(slot, row_image=images[slot]), problem="x" * 5000) for slot in range(1024)]
    largest = running(size=1024, imageColumn="image")
    roster = decide_with(largest, **pods(*stuck), summary=summary).sandboxes.roster
    assert len(roster.problems) == 1024
    assert len(roster.model_dump_json()) < 2**21
    assert len(summary.model_dump_json()) < 2**20 * 0.6
    assert len(decide_with(largest, **pods()).sandboxes.missing_pods) == 64


@pytest.mark.parametrize(
    ("terminated", "readiness_changed", "never_started"),
    [
        ({"exitCode": 128, "reason": "StartError", "startedAt": "1970-01-01T00:00:00Z"}, 0, True),
        ({"exitCode": 1, "reason": "Error", "startedAt": at(2).isoformat()}, 0, True),
        ({"exitCode": 1, "reason": "Error", "startedAt": at(2).isoformat()}, 5, False),
        ({"exitCode": 137, "reason": "Error", "startedAt": at(2).isoformat()}, 0, False),
    ],
)
def test_an_agent_that_never_started_is_told_from_one_that_ended(terminated, readiness_changed, never_started):
    container = {"name": "sandbox", "ready": False, "restartCount": 0, "state": {"terminated": terminated}}
    ready = {"type": "Ready", "status": "False", "lastTransitionTime": at(readiness_changed).isoformat()}
    pod = {
        "metadata": {"name": "s", "uid": "u", "labels": {"nrl.dev/role": "sandbox", "nrl.dev/slot": "0"}},
        "spec": {},
        "status": {"phase": "Failed", "conditions": [ready], "containerStatuses": [container]},
    }
    assert bool(PodState.of(pod).failed_start) == never_started
