"""Starting, stopping and resuming."""

from dataclasses import replace
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nrl_api.status import MAX_ATTEMPTS
from nrl_operator.policy.actions import ActionError
from nrl_operator.policy.decide import decide
from nrl_operator.policy.observed import RayJob
from tests.support.common import PROGRAM, spec
from tests.support.operator.situations import (
    ACTIVE,
    BAD_EDIT,
    CHECK,
    CHECKED,
    CHECKING,
    CLEAR,
    CLUSTER,
    CREATE,
    CREATING,
    DELETE,
    ENDED,
    GPUS,
    HEAD,
    HELD,
    INVALID_SPEC,
    LEAVING,
    MISSING,
    NEW,
    NOW,
    PREFLIGHT_POD,
    READY,
    RESUMED,
    RUNNING,
    STOP,
    STOPPED,
    STOPPING,
    SUBMIT,
    SUBMITTING,
    SUSPENDED,
    TRAINING,
    WORKER,
    action_type,
    after,
    ended,
    expect,
    leaving,
    preflight_pod_with,
    preflight_result,
)

STUCK = replace(WORKER, ready=False, problem="ErrImagePull: no such image")

CASES = {
    "new": (NEW, {}, "Pending", CHECK, "Checking"),
    "a new program": (NEW, {"spec": spec(**PROGRAM)}, "Pending", CREATE, "for KubeRay"),
    "new and suspended": (NEW, {"spec": SUSPENDED}, "Suspended", None, "spec.suspend"),
    "no storage": (NEW, {"spec": spec(storage=None)}, "Failed", None, "spec.storage.claimName"),
    "new with GPUs": (NEW, {"spec": spec(cluster=GPUS)}, "Pending", CHECK, "before taking its pods"),
    "killed before the preflight": (CHECKING, {"preflights": ()}, "Pending", CHECK, ""),
    "preflight quota": (
        CHECKING,
        {"preflights": (), "action_error": ActionError("quota", False)},
        "Pending",
        CHECK,
        "quota",
    ),
    "preflight running": (CHECKING, {}, "Pending", None, "before taking its pods"),
    "preflight stuck": (CHECKING, preflight_pod_with(problem="ErrImagePull"), "Pending", None, "pod p: ErrImagePull"),
    "preflight evicted": (CHECKING, preflight_pod_with(ended=True, problem="Evicted"), "Pending", CLEAR, "Evicted"),
    "preflight leaving": (CHECKING, preflight_pod_with(deleting=True), "Pending", None, ""),
    "preflight failed": (CHECKING, preflight_result(cause="BadInput", message="use fsdp"), "Failed", CLEAR, "use fsdp"),
    "preflight met an outage": (
        CHECKING,
        preflight_result(cause="Storage", message="hub away"),
        "Recovering",
        CLEAR,
        "hub away",
    ),
    "only the image": (NEW, {"checks_image": True, "spec": spec(storage=None)}, "Pending", CHECK, ""),
    "the image is fine": (
        CHECKING,
        preflight_result("Succeeded", message="torch 2") | {"checks_image": True},
        "Succeeded",
        CLEAR,
        "torch 2",
    ),
    "preflight too large": (CHECKING, preflight_pod_with(137, "OOMKilled", ""), "Failed", CLEAR, "cluster.head.memory"),
    "preflight crashed": (
        CHECKING,
        preflight_pod_with(128, "StartError", "no python"),
        "Failed",
        CLEAR,
        "128: no python",
    ),
    "preflight over its limit": (
        CHECKING,
        preflight_pod_with(None, "Evicted", "disk"),
        "Failed",
        CLEAR,
        "(Evicted): disk",
    ),
    "preflight passed": (CHECKING, preflight_pod_with(0, "Completed", ""), "Pending", CREATE, "for KubeRay"),
    "an older attempt's preflight": (
        CHECKING,
        preflight_pod_with(0, "Completed", "", attempt="0"),
        "Pending",
        CHECK,
        "",
    ),
    "killed after the preflight": (CHECKED, {"preflights": ()}, "Pending", CREATE, ""),
    "preflight left over": (CHECKED, {"cluster": CLUSTER}, "Pending", CLEAR, "KubeRay"),
    "stopped in the preflight": (CHECKING, {"spec": spec(cluster=GPUS, suspend=True)}, "Suspending", CLEAR, "before"),
    "invalid spec": (NEW, INVALID_SPEC, "Failed", None, "spec.x: bad"),
    "killed before creating": (CREATING, {}, "Pending", CREATE, ""),
    "quota on the cluster": (
        CREATING,
        {"action_error": ActionError("exceeded quota", False)},
        "Pending",
        CREATE,
        "quota",
    ),
    "invalid pod template": (
        CREATING,
        {"action_error": ActionError("unknown field", True)},
        "Failed",
        None,
        "unknown field",
    ),
    "a stranger's cluster": (CREATING, {"cluster": replace(CLUSTER, run_uid=None)}, "Pending", CREATE, ""),
    "an older attempt's cluster": (READY, {"cluster": replace(CLUSTER, attempt="0")}, "Pending", DELETE, "old pods"),
    "quota on pods": (
        READY,
        {"pods": (HEAD,), "cluster": replace(CLUSTER, replica_failure="quota")},
        "Pending",
        None,
        "quota",
    ),
    "image": (READY, {"pods": (HEAD, STUCK)}, "Starting", None, "trainer pod w: ErrImagePull: no such image"),
    "mount": (READY, {"pods": (HEAD,), "warning": "no such secret"}, "Pending", None, "no such secret"),
    "a leaving pod": (READY, {"pods": (HEAD, leaving(WORKER))}, "Pending", None, "1 of 2"),
    "ready": (READY, {}, "Starting", SUBMIT, ""),
    "stopped while starting": (READY, {"spec": SUSPENDED}, "Suspending", DELETE, "before training"),
    "killed before submitting": (SUBMITTING, {"job": MISSING}, "Starting", SUBMIT, ""),
    "killed after submitting": (SUBMITTING, {"job": ACTIVE}, "Starting", None, ""),
    "stopped unsubmitted": (SUBMITTING, {"spec": SUSPENDED, "job": MISSING}, "Suspending", DELETE, "before"),
    "stopped while loading": (SUBMITTING, {"spec": SUSPENDED, "job": ACTIVE}, "Suspending", STOP, ""),
    "training": (RUNNING, {}, "Running", None, "Training"),
    "no answer": (RUNNING, {"job": RayJob(), "summary": None}, "Running", None, "Waiting for the head"),
    "slow dashboard": (RUNNING, {"job": RayJob()}, "Running", None, "Training"),
    "head unreachable": (SUBMITTING, {"job": RayJob(message="blocked")}, "Starting", None, "blocked"),
    "job refused": (SUBMITTING, {"action_error": ActionError("no agent", False)}, "Starting", SUBMIT, "no agent"),
    "worker lost while stopping": (STOPPING, ended("Failed"), "Suspending", DELETE, "without a new checkpoint"),
    "resume with a bad edit": (RESUMED, BAD_EDIT, "Suspending", DELETE, "cannot import"),
    "held after a bad edit": (HELD, {}, "Suspended", None, "Could not resume: cannot import"),
    "bad edit mended": (HELD, {"generation": 2}, "Pending", CHECK, ""),
    "invalid spec on resume": (STOPPED, INVALID_SPEC, "Suspended", None, "Could not resume: spec.x: bad"),
    "invalid spec while leaving": (LEAVING, INVALID_SPEC, "Suspending", DELETE, "spec.x: bad"),
    "invalid spec while training": (RUNNING, INVALID_SPEC, "Running", None, "Training"),
    "failed after new steps": (RESUMED, ended("Failed", cause="BadInput"), "Failed", DELETE, "words"),
    "head not ready": (RUNNING, {"pods": (replace(HEAD, ready=False), WORKER)}, "Running", None, "Training"),
    "done but not exited": (RUNNING, ended("Succeeded") | {"job": ACTIVE}, "Running", None, ""),
    "done": (RUNNING, ended("Succeeded"), "Succeeded", DELETE, "words"),
    "failed": (RUNNING, ended("Failed", "a\nb", cause="BadInput"), "Failed", DELETE, "a b"),
    "reporter slow": (RUNNING, {"job": ENDED, "summary": None}, "Running", None, ""),
    "stop": (RUNNING, {"spec": SUSPENDED}, "Suspending", STOP, "checkpoint"),
    "edited unseen": (RUNNING, {"spec": spec(training={"steps": 7})}, "Suspending", STOP, ""),
    "resumed while stopping": (STOPPING, {"spec": spec()}, "Suspending", STOP, ""),
    "finished while stopping": (STOPPING, ended("Succeeded"), "Succeeded", DELETE, ""),
    "stop overdue": (STOPPING, {"now": NOW + timedelta(hours=1)}, "Suspending", DELETE, "without a new checkpoint"),
    "head lost while stopping": (STOPPING, {"pods": ()}, "Suspending", DELETE, "without a new checkpoint"),
    "pods still there": (LEAVING, {"cluster": None}, "Suspending", None, "old pods"),
    "stopped": (STOPPED, {}, "Suspended", None, "Stopped after step 3"),
    "resumed": (STOPPED, {"spec": spec()}, "Pending", CHECK, ""),
}


@pytest.mark.parametrize("case", CASES)
def test_decision(case):
    expect(*CASES[case])


@pytest.mark.parametrize("case", ["image", "training", "no answer", "done", "stop", "stopped", "quota on the cluster"])
def test_nothing_is_written_while_nothing_changes(case):
    base, changes, *_ = CASES[case]
    settled = after(replace(base, **changes), action_error=None, now=NOW + timedelta(seconds=9))
    assert decide(settled).status == settled.status


def test_what_a_run_made_outlasts_its_pods():
    status = decide(replace(STOPPED, spec=spec())).status
    assert status.progress.step == 3
    assert status.progress.seconds_left is None
    assert status.checkpoints[0].step == 2
    assert status.logs.tail == ["line"]
    assert status.logs.path == "/workspace/runs/run-run-1/logs/attempt-1.log"
    assert [(attempt.number, attempt.outcome) for attempt in status.attempts] == [(1, "Stopped"), (2, None)]


def test_attempts_are_bounded_and_keep_counting():
    observed = NEW
    for _ in range(MAX_ATTEMPTS + 5):
        observed = after(after(observed, spec=SUSPENDED), spec=spec())
    assert [attempt.number for attempt in observed.status.attempts] == list(range(6, MAX_ATTEMPTS + 6))


WORLDS = st.fixed_dictionaries(
    {
        "spec": st.sampled_from([spec(), spec(), SUSPENDED, spec(cluster=GPUS)]),
        "preflights": st.sampled_from(
            [(), *(preflight_pod_with(code, "", "")["preflights"] for code in (0, 1)), (PREFLIGHT_POD,)]
        ),
        "cluster": st.sampled_from([CLUSTER, CLUSTER, None, replace(CLUSTER, run_uid="other")]),
        "pods": st.sampled_from([(HEAD, WORKER), (HEAD, WORKER), (), (replace(HEAD, uid="2"), WORKER)]),
        "job": st.sampled_from([ACTIVE, MISSING, ENDED, RayJob()]),
        "summary": st.sampled_from([None, TRAINING, ended("Succeeded")["summary"], ended("Stopped")["summary"]]),
    }
)


@given(st.sampled_from([NEW, CHECKING, READY, RUNNING]), st.lists(WORLDS, max_size=15))
def test_what_holds_whatever_happens(observed, worlds):
    for world in worlds:
        observed = replace(observed, **world)
        before = observed.status
        decision = decide(observed)
        if before.phase and before.phase.ended:
            assert decision.status == before
            assert action_type(decision) in (None, DELETE, CLEAR)
        elif decision.status.phase == "Succeeded":
            assert observed.summary.ended.outcome == "Succeeded"
        if action_type(decision) is SUBMIT:
            assert not decision.status.attempts[-1].submitted
        if action_type(decision) is CREATE:
            assert decision.status.attempts[-1].checked
        if action_type(decision) is DELETE:
            assert observed.cluster.run_uid == "run-1"
        assert sum(not attempt.outcome for attempt in decision.status.attempts) <= 1
        observed = after(observed)


def test_a_bad_edit_does_not_strand_a_run_that_only_generates():
    """It has no checkpoints, and no other run may write to its buffer."""
    generating = spec(mode="generate", buffer={"kind": "files"})
    stopped = replace(STOPPED, spec=generating, status=STOPPED.status.model_copy(update={"checkpoints": []}))
    assert after(stopped).open_attempt.resumed_from == stopped.status.progress.step > 0
