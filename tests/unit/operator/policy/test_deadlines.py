"""Deadlines, and the time for which a finished run stays."""

from dataclasses import replace

import pytest

from nrl_api.protocol.events import AttemptSummary
from nrl_operator.policy import gitops
from nrl_operator.policy.actions import DeleteRun
from nrl_operator.policy.decision import SLOW_POLL, Requeue
from tests.support.common import spec
from tests.support.operator.situations import (
    CHECKING,
    CLEAR,
    CLUSTER,
    DELETE,
    GONE,
    HEAD,
    NEW,
    RUNNING,
    SILENT,
    STOP,
    STOPPED,
    TRAINING,
    action_type,
    after,
    at,
    condition,
    decide_with,
    ended,
    expect,
    passed,
    run_up,
)

LIMITS = {"startSeconds": 100, "runSeconds": 1000}
BEGUN = passed(after(replace(NEW, spec=spec(deadlines=LIMITS))))
BROKEN = (replace(HEAD, ready=False, problem="ImagePullBackOff"),)
WAITING = after(replace(BEGUN, cluster=CLUSTER, pods=BROKEN))
LOADING = run_up(BEGUN, AttemptSummary(message="Loading"))
TIMED = run_up(BEGUN)
OVERDUE = after(replace(TIMED, now=at(1000)))
BACKING_OFF = after(replace(TIMED, **ended("Failed")))
SLOW = {"checkpoints": {"gracePeriodSeconds": 7200}}
SLOW_STOP = after(replace(run_up(after(replace(NEW, spec=spec(**SLOW)))), spec=spec(suspend=True, **SLOW)))

CASES = {
    "pods just in time": (WAITING, {"now": at(100)}, "Pending", None, "ImagePullBackOff"),
    "pods never start": (WAITING, {"now": at(101)}, "Failed", DELETE, "(100 s): Waiting for the head pod h: Image"),
    "loading never ends": (LOADING, {"now": at(101)}, "Failed", DELETE, "startSeconds (100 s): Loading"),
    "began while the operator was away": (LOADING, {"now": at(500), "summary": TRAINING}, "Running", None, "Training"),
    "the preflight never ends": (CHECKING, {"now": at(3601)}, "Failed", CLEAR, "startSeconds"),
    "a restart is slow": (after(BACKING_OFF, **SILENT), {"now": at(101)}, "Recovering", None, "startSeconds"),
    "time is left": (TIMED, {"now": at(999)}, "Running", None, "Training"),
    "time is up": (TIMED, {"now": at(1000)}, "Running", STOP, "runSeconds (1000 s). Saving"),
    "saved": (OVERDUE, ended("Stopped"), "Failed", DELETE, "runSeconds (1000 s). words"),
    "lost in the save": (OVERDUE, {"pods": (HEAD,)}, "Failed", DELETE, "without a new checkpoint"),
    "finished after all": (OVERDUE, ended("Succeeded"), "Succeeded", DELETE, "words"),
    "time is up between attempts": (BACKING_OFF, {"now": at(1000)}, "Failed", DELETE, "runSeconds"),
    "time is up before the pods": (WAITING, {"now": at(1000)}, "Failed", DELETE, "runSeconds"),
    "a stop may take the grace period": (SLOW_STOP, {"now": at(7200)}, "Suspending", STOP, "Saving"),
    "but no longer": (SLOW_STOP, {"now": at(7201)}, "Suspending", DELETE, "120 minutes"),
}


@pytest.mark.parametrize("case", CASES)
def test_decision(case):
    expect(*CASES[case])


@pytest.mark.parametrize("case", ["saved", "time is up between attempts", "time is up before the pods"])
def test_the_deadline_is_given_as_the_reason_and_no_restart_is_promised(case):
    status = decide_with(CASES[case][0], **CASES[case][1]).status
    assert condition(status, "Failed").reason == "DeadlineExceeded"
    assert status.attempts[-1].retry_at is None


def test_time_spent_stopped_does_not_count():
    stopping = replace(TIMED, spec=spec(deadlines=LIMITS, suspend=True), now=at(400), **ended("Stopped"))
    resumed = run_up(after(after(after(stopping, **GONE), spec=TIMED.spec, now=at(9000))))
    assert [action_type(decide_with(resumed, now=at(seconds))) for seconds in (9599, 9600)] == [None, STOP]


@pytest.mark.parametrize("result", [ended("Succeeded"), ended("Failed", cause="BadInput")])
@pytest.mark.parametrize(
    ("ttl", "changes", "action", "requeue"),
    [
        (None, {"now": at(10**6)}, None, None),
        (60, {"now": at(110)}, None, Requeue(50)),
        (60, {"now": at(155)}, None, Requeue(5)),  # As long as a routine poll, but not to be stretched like one.
        (60, {"now": at(160)}, DeleteRun, None),
        (0, {}, DeleteRun, None),
        (0, {"cluster": CLUSTER}, DELETE, SLOW_POLL),
    ],
)
def test_a_finished_run_goes_after_its_ttl(result, ttl, changes, action, requeue):
    finished = after(replace(RUNNING, now=at(100), **result), **GONE)
    decision = decide_with(finished, spec=spec(ttlSecondsAfterFinished=ttl), **changes)
    assert action_type(decision) == action
    assert decision.requeue == requeue


def test_a_stopped_run_has_not_finished():
    assert action_type(decide_with(STOPPED, spec=spec(suspend=True, ttlSecondsAfterFinished=0), now=at(100))) is None


@pytest.mark.parametrize(
    ("metadata", "tool"),
    [
        ({"labels": {"kustomize.toolkit.fluxcd.io/name": "runs"}}, "Flux"),
        ({"annotations": {"argocd.argoproj.io/tracking-id": "runs:nrl.dev/RLRun:ns/run"}}, "Argo CD"),
    ],
)
def test_a_run_that_would_be_created_again_outlasts_its_ttl_and_says_so(metadata, tool):
    applied = replace(RUNNING, spec=spec(ttlSecondsAfterFinished=0), applied_by=gitops.applied_by(metadata))
    decision = decide_with(after(replace(applied, **ended("Succeeded")), **GONE), now=at(100))
    assert action_type(decision) is None
    assert decision.status.message.endswith(f"since {tool} would create it again")
