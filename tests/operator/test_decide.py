"""The life of a run, without a cluster. e2e/ shows the same on a real one."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nrl_api.events import Summary
from nrl_api.status import MAX_ATTEMPTS, Checkpoint, Progress, Status
from nrl_operator.decide import decide
from nrl_operator.manifests.inputs import Owner, Site
from nrl_operator.observed import Action, ClusterState, Job, JobPhase, Observed, Refusal
from nrl_operator.pod_state import Exit, PodState
from tests.support import spec

NOW = datetime(2026, 1, 1, tzinfo=UTC)
HEAD = PodState("h", "head-1", "head", "10.0.0.1", scheduled=True, started=True, ready=True)
WORKER = replace(HEAD, name="w", uid="worker-1", role="trainer")
CLUSTER = ClusterState("cluster-1", "run-1", "1")
TRAINING = Summary(
    message="Training",
    progress=Progress(step=3, total_steps=9, seconds_left=60),
    checkpoints=[Checkpoint(step=2, path="p")],
    tail=["line"],
)
ACTIVE, MISSING, ENDED = Job(JobPhase.ACTIVE), Job(JobPhase.MISSING), Job(JobPhase.ENDED, "code 137", NOW)
SUSPENDED = spec(suspend=True)


def after(observed, **changes):
    """What the next look sees, once the decision on this one has been written."""
    return replace(observed, status=Status.model_validate(decide(observed).status.document()), **changes)


def ended(outcome, message="words"):
    return {"job": ENDED, "summary": TRAINING.model_copy(update={"outcome": outcome, "message": message})}


NEW = Observed(Owner("ns", "run", "run-1"), 1, spec(), Status(), Site().reader, NOW)
CREATING = after(NEW)
READY = replace(CREATING, cluster=CLUSTER, pods=(HEAD, WORKER))
SUBMITTING = after(READY)
RUNNING = after(replace(SUBMITTING, job=ACTIVE, summary=TRAINING))
STOPPING = after(replace(RUNNING, spec=SUSPENDED))
LEAVING = after(replace(STOPPING, **ended("Stopped", "Stopped after step 3")), job=Job(), summary=None)
STOPPED = after(replace(LEAVING, cluster=None, pods=()))
RESUMING = after(replace(STOPPED, spec=spec()), cluster=replace(CLUSTER, attempt="2"), pods=(HEAD, WORKER))
RESUMED = after(RESUMING)
SLIP = {"job": ENDED, "summary": Summary(outcome="Failed", message="cannot import")}
HELD = after(replace(RESUMED, **SLIP), cluster=None, pods=(), job=Job(), summary=None)
CREATE, SUBMIT, STOP, DELETE, CHECK, CLEAR = Action
GPUS = {"trainer": {"gpus": 8}}
CHECKER = PodState("p", "preflight-1", "preflight", scheduled=True, started=True, attempt="1")
CHECKING = after(replace(NEW, spec=spec(cluster=GPUS)), preflights=(CHECKER,))


def checker(*ending, **changes):
    return {"preflights": (replace(CHECKER, exit=Exit(*ending) if ending else None, **changes),)}


CHECKED = after(replace(CHECKING, **checker(0, "Completed", "")))
STUCK = replace(WORKER, ready=False, problem="ErrImagePull: no such image")

CASES = {
    "new": (NEW, {}, "Pending", CREATE, "Creating"),
    "new and suspended": (NEW, {"spec": SUSPENDED}, "Suspended", None, "spec.suspend"),
    "no storage": (NEW, {"spec": spec(storage=None)}, "Failed", None, "spec.storage.claimName"),
    "new with GPUs": (NEW, {"spec": spec(cluster=GPUS)}, "Pending", CHECK, "before taking GPUs"),
    "killed before the preflight": (CHECKING, {"preflights": ()}, "Pending", CHECK, ""),
    "preflight quota": (CHECKING, {"preflights": (), "refusal": Refusal("quota", False)}, "Pending", CHECK, "quota"),
    "preflight running": (CHECKING, {}, "Pending", None, "before taking GPUs"),
    "preflight stuck": (CHECKING, checker(problem="ErrImagePull"), "Pending", None, "pod p: ErrImagePull"),
    "preflight evicted": (CHECKING, checker(gone=True, problem="Evicted"), "Pending", CLEAR, "Evicted"),
    "preflight leaving": (CHECKING, checker(gone=True, deleting=True), "Pending", None, ""),
    "preflight failed": (CHECKING, checker(1, "Error", "use fsdp"), "Failed", CLEAR, "use fsdp"),
    "preflight too large": (CHECKING, checker(137, "OOMKilled", ""), "Failed", CLEAR, "cluster.head.memory"),
    "preflight crashed": (CHECKING, checker(128, "StartError", "no python"), "Failed", CLEAR, "128: no python"),
    "preflight over its limit": (CHECKING, checker(None, "Evicted", "disk"), "Failed", CLEAR, "(Evicted): disk"),
    "preflight passed": (CHECKING, checker(0, "Completed", ""), "Pending", CREATE, "Creating"),
    "an older attempt's preflight": (CHECKING, checker(0, "Completed", "", attempt="0"), "Pending", CHECK, ""),
    "killed after the preflight": (CHECKED, {"preflights": ()}, "Pending", CREATE, ""),
    "preflight left over": (CHECKED, {"cluster": CLUSTER}, "Pending", CLEAR, "KubeRay"),
    "stopped in the preflight": (CHECKING, {"spec": spec(cluster=GPUS, suspend=True)}, "Suspending", CLEAR, "before"),
    "unreadable": (NEW, {"spec": "spec.x: bad"}, "Failed", None, "spec.x: bad"),
    "killed before creating": (CREATING, {}, "Pending", CREATE, ""),
    "quota on the cluster": (CREATING, {"refusal": Refusal("exceeded quota", False)}, "Pending", CREATE, "quota"),
    "invalid pod template": (CREATING, {"refusal": Refusal("unknown field", True)}, "Failed", None, "unknown field"),
    "a stranger's cluster": (CREATING, {"cluster": replace(CLUSTER, run_uid=None)}, "Pending", CREATE, ""),
    "an older attempt's cluster": (READY, {"cluster": replace(CLUSTER, attempt="0")}, "Pending", DELETE, "old pods"),
    "quota on pods": (READY, {"pods": (HEAD,), "cluster": replace(CLUSTER, refusal="quota")}, "Pending", None, "quota"),
    "image": (READY, {"pods": (HEAD, STUCK)}, "Starting", None, "trainer pod w: ErrImagePull: no such image"),
    "mount": (READY, {"pods": (HEAD,), "warning": "no such secret"}, "Pending", None, "no such secret"),
    "a leaving pod": (READY, {"pods": (HEAD, replace(WORKER, gone=True))}, "Pending", None, "1 of 2"),
    "ready": (READY, {}, "Starting", SUBMIT, ""),
    "stopped while starting": (READY, {"spec": SUSPENDED}, "Suspending", DELETE, "before training"),
    "killed before submitting": (SUBMITTING, {"job": MISSING}, "Starting", SUBMIT, ""),
    "killed after submitting": (SUBMITTING, {"job": ACTIVE}, "Starting", None, ""),
    "stopped while loading": (SUBMITTING, {"spec": SUSPENDED, "summary": Summary()}, "Suspending", DELETE, "before"),
    "training": (RUNNING, {}, "Running", None, "Training"),
    "no answer": (RUNNING, {"job": Job(), "summary": None}, "Running", None, "Waiting for the head"),
    "slow dashboard": (RUNNING, {"job": Job()}, "Running", None, "Training"),
    "head unreachable": (SUBMITTING, {"job": Job(message="blocked")}, "Starting", None, "blocked"),
    "job refused": (SUBMITTING, {"refusal": Refusal("no agent", False)}, "Starting", SUBMIT, "no agent"),
    "worker lost while stopping": (STOPPING, ended("Failed"), "Suspending", DELETE, "without a new checkpoint"),
    "resume with a slip": (RESUMED, SLIP, "Suspending", DELETE, "cannot import"),
    "held after a slip": (HELD, {}, "Suspended", None, "Could not resume: cannot import"),
    "slip mended": (HELD, {"generation": 2}, "Pending", CREATE, ""),
    "unreadable on resume": (STOPPED, {"spec": "spec.x: bad"}, "Suspended", None, "Could not resume: spec.x: bad"),
    "failed after new steps": (RESUMED, ended("Failed"), "Failed", DELETE, "words"),
    "head not ready": (RUNNING, {"pods": (replace(HEAD, ready=False), WORKER)}, "Running", None, "Training"),
    "done but not exited": (RUNNING, ended("Succeeded") | {"job": ACTIVE}, "Running", None, ""),
    "done": (RUNNING, ended("Succeeded"), "Succeeded", DELETE, "words"),
    "failed": (RUNNING, ended("Failed", "a\nb"), "Failed", DELETE, "a b"),
    "worker died": (RUNNING, ended("Failed") | {"pods": (HEAD, STUCK)}, "Failed", DELETE, "w: ErrImagePull"),
    "exit without a result": (RUNNING, {"job": ENDED}, "Failed", DELETE, "code 137"),
    "reporter slow": (RUNNING, {"job": ENDED, "summary": None}, "Running", None, ""),
    "reporter dead": (RUNNING, {"job": ENDED, "summary": None, "now": NOW + timedelta(hours=1)}, "Failed", DELETE, ""),
    "head replaced": (RUNNING, {"pods": (replace(HEAD, uid="2"), WORKER), "job": Job()}, "Failed", DELETE, "lost"),
    "head evicted": (RUNNING, {"pods": (replace(HEAD, gone=True, problem="Evicted"),)}, "Failed", DELETE, "Evicted"),
    "head restarted": (RUNNING, {"pods": (replace(HEAD, restarts=1), WORKER)}, "Failed", DELETE, "restarted"),
    "job forgotten": (RUNNING, {"job": MISSING}, "Failed", DELETE, "no longer knows"),
    "cluster deleted": (RUNNING, {"cluster": None}, "Failed", None, "RayCluster was deleted"),
    "stop": (RUNNING, {"spec": SUSPENDED}, "Suspending", STOP, "checkpoint"),
    "edited unseen": (RUNNING, {"spec": spec(training={"steps": 7})}, "Suspending", STOP, ""),
    "resumed while stopping": (STOPPING, {"spec": spec()}, "Suspending", STOP, ""),
    "finished while stopping": (STOPPING, ended("Succeeded"), "Succeeded", DELETE, ""),
    "stop overdue": (STOPPING, {"now": NOW + timedelta(hours=1)}, "Suspending", DELETE, "without a new checkpoint"),
    "head lost while stopping": (STOPPING, {"pods": ()}, "Suspending", DELETE, "without a new checkpoint"),
    "pods still there": (LEAVING, {"cluster": None}, "Suspending", None, "old pods"),
    "stopped": (STOPPED, {}, "Suspended", None, "Stopped after step 3"),
    "resumed": (STOPPED, {"spec": spec()}, "Pending", CREATE, ""),
}


@pytest.mark.parametrize("case", CASES)
def test_decision(case):
    base, changes, phase, action, words = CASES[case]
    decision = decide(replace(base, **changes))
    assert (decision.status.phase, decision.action) == (phase, action)
    assert words in decision.status.message
    holding = {condition.type for condition in decision.status.conditions if condition.status == "True"}
    assert holding == {"Complete" if phase == "Succeeded" else phase} & {"Complete", "Failed", "Suspended"}


@pytest.mark.parametrize("case", ["image", "training", "no answer", "done", "stop", "stopped", "quota on the cluster"])
def test_nothing_is_written_while_nothing_changes(case):
    base, changes, *_ = CASES[case]
    settled = after(replace(base, **changes), refusal=None, now=NOW + timedelta(seconds=9))
    assert decide(settled).status == settled.status


def test_what_a_run_made_outlasts_its_pods():
    status = decide(replace(STOPPED, spec=spec())).status
    assert (status.progress.step, status.progress.seconds_left, status.checkpoints[0].step) == (3, None, 2)
    assert (status.logs.tail, status.logs.path) == (["line"], "/workspace/runs/run-run-1/logs/attempt-1.log")
    assert [(attempt.number, attempt.outcome) for attempt in status.attempts] == [(1, "Stopped"), (2, None)]


def test_a_large_logprob_gap_raises_a_condition_for_as_long_as_it_lasts():
    observed, seen = RUNNING, []
    for gap in (0.03, 0.5, 0.03):
        progress = Progress(step=3, total_steps=9, metrics={"logprobGap": gap})
        observed = after(replace(observed, summary=TRAINING.model_copy(update={"progress": progress})))
        seen += [(c.status, "by 0.50" in c.message) for c in observed.status.conditions if c.type == "LogprobGapHigh"]
    assert seen == [("False", False), ("True", True), ("False", False)]


def test_attempts_are_bounded_and_keep_counting():
    observed = NEW
    for _ in range(MAX_ATTEMPTS + 5):
        observed = after(after(observed, spec=SUSPENDED), spec=spec())
    assert [attempt.number for attempt in observed.status.attempts] == list(range(6, MAX_ATTEMPTS + 6))


WORLDS = st.fixed_dictionaries(
    {
        "spec": st.sampled_from([spec(), spec(), SUSPENDED, spec(cluster=GPUS)]),
        "preflights": st.sampled_from([(), *(checker(code, "", "")["preflights"] for code in (0, 1)), (CHECKER,)]),
        "cluster": st.sampled_from([CLUSTER, CLUSTER, None, replace(CLUSTER, run_uid="other")]),
        "pods": st.sampled_from([(HEAD, WORKER), (HEAD, WORKER), (), (replace(HEAD, uid="2"), WORKER)]),
        "job": st.sampled_from([ACTIVE, MISSING, ENDED, Job()]),
        "summary": st.sampled_from([None, TRAINING, ended("Succeeded")["summary"], ended("Stopped")["summary"]]),
    }
)


@given(st.sampled_from([NEW, CHECKING, READY, RUNNING]), st.lists(WORLDS, max_size=15))
def test_what_holds_whatever_happens(observed, worlds):
    for world in worlds:
        observed = replace(observed, **world)
        before, decision = observed.status, decide(observed)
        if before.phase and before.phase.ended:
            assert (decision.status, decision.action in (None, DELETE, CLEAR)) == (before, True)
        elif decision.status.phase == "Succeeded":
            assert observed.summary.outcome == "Succeeded"
        if decision.action is SUBMIT:
            assert not decision.status.attempts[-1].submitted
        if decision.action is CREATE and observed.spec.cluster.gpus:
            assert decision.status.attempts[-1].checked
        if decision.action is DELETE:
            assert observed.cluster.run_uid == "run-1"
        assert sum(not attempt.outcome for attempt in decision.status.attempts) <= 1
        observed = after(observed)
