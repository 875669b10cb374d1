"""What ends an attempt, and which cause it is given."""

from dataclasses import replace

import pytest

from nrl_api.status import MAX_LAST_LINES
from nrl_operator.policy.observed import RayJob
from tests.support.operator.situations import (
    ACTIVE,
    CLUSTER,
    DELETE,
    ENDED,
    ENGINE,
    GONE,
    HEAD,
    MISSING,
    NO_RETRIES,
    NOW,
    RUNNING,
    SILENT,
    STOP,
    SUBMITTING,
    SUSPENDED,
    WORKER,
    action_type,
    after,
    at,
    condition,
    decide_with,
    ended,
    expect,
    leaving,
    on_dead_node,
    restarted,
    training,
)

ACTOR_DIED = ended("Failed", "an actor died", cause="PodLost")
NEW_WORKER = replace(WORKER, uid="worker-2")
EVICTED = {"ready": False, "ended": True, "problem": "Evicted: disk"}

# What is seen; the cause, the node and words of the message.
FAILURES = {
    "exception": (ended("Failed", address=WORKER.ip), "Exception", "b", "words"),
    "cuda memory": (ended("Failed", cause="OutOfGpuMemory"), "OutOfGpuMemory", None, "words"),
    "exit without a result": ({"job": ENDED}, "Crashed", "a", "code 137"),
    "reporter dead": ({"job": ENDED, "summary": None, "now": at(121)}, "Crashed", "a", "driver died"),
    "job forgotten": ({"job": MISSING}, "Crashed", "a", "no longer knows"),
    "head replaced": (SILENT | {"pods": (replace(HEAD, uid="2"), WORKER)}, "PodLost", None, "head pod was lost"),
    "head evicted": (SILENT | {"pods": (replace(HEAD, **EVICTED), WORKER)}, "PodLost", "a", "Evicted: disk"),
    "head restarted": ({"pods": (restarted(HEAD), WORKER)}, "Crashed", "a", "restarted in the head pod h"),
    "head too small": ({"pods": (restarted(HEAD, "OOMKilled"), WORKER)}, "OutOfHostMemory", "a", "head.memory"),
    "cluster deleted": (GONE, "PodLost", None, "head pod was lost"),
    "trainer replaced": ({"pods": (HEAD, NEW_WORKER)}, "PodLost", None, "trainer pod was lost"),
    "trainer evicted": (ACTOR_DIED | {"pods": (HEAD, replace(WORKER, **EVICTED))}, "PodLost", "b", "Evicted: disk"),
    "trainer restarted": (ACTOR_DIED | {"pods": (HEAD, restarted(WORKER))}, "Crashed", "b", "code 137"),
    "trainer too small": (
        ACTOR_DIED | {"pods": (HEAD, restarted(WORKER, "OOMKilled"))},
        "OutOfHostMemory",
        "b",
        "trainer.memory",
    ),
    "an old restart": ({"job": ENDED, "pods": (HEAD, restarted(WORKER, "OOMKilled", -1))}, "Crashed", "a", "driver"),
    "head's node": (SILENT | {"pods": (on_dead_node(HEAD), WORKER)}, "NodeLost", "a", "node a"),
    "trainer's node": (ACTOR_DIED | {"pods": (HEAD, on_dead_node(WORKER))}, "NodeLost", "b", "node b"),
    "node, and no reporter": (
        {"job": ENDED, "summary": None, "pods": (HEAD, on_dead_node(WORKER))},
        "NodeLost",
        "b",
        "node b",
    ),
    "never explained": (ACTOR_DIED | {"now": at(121)}, "PodLost", None, "an actor died"),
    "frozen": ({"summary": training(silent_seconds=1811)}, "Stalled", "a", "frozen"),
}


@pytest.mark.parametrize("case", FAILURES)
def test_a_failure_is_given_its_cause_and_a_restart(case):
    changes, cause, node, words = FAILURES[case]
    status = decide_with(RUNNING, **changes).status
    (attempt,) = status.attempts
    assert status.phase == "Recovering"
    assert attempt.outcome == "Failed"
    assert attempt.cause == cause
    assert attempt.node == node
    assert words in attempt.message
    assert status.retries.infrastructure + status.retries.application == 1


@pytest.mark.parametrize("case", FAILURES)
def test_without_retries_it_ends_the_run_and_frees_the_pods(case):
    changes, cause, _, words = FAILURES[case]
    failed = after(replace(RUNNING, spec=NO_RETRIES, **changes))
    assert failed.status.phase == "Failed"
    assert condition(failed.status, "Failed").reason == cause
    assert words in failed.status.message
    assert action_type(decide_with(failed, cluster=CLUSTER, pods=(HEAD,))) is DELETE


NOT_FAILURES = {
    "a dead node takes a minute to show": ACTOR_DIED | {"now": at(119)},
    "the log is not whole yet": ended("Failed") | {"job": ACTIVE},
    "the reporter may know of a save": {"job": ENDED, "summary": None, "pods": (HEAD, NEW_WORKER)},
    "a long step": {"summary": training(silent_seconds=1800)},
    "a day without an answer": SILENT | {"now": at(86400)},
    "a rollout pod leaves": {"pods": (HEAD, WORKER, leaving(ENGINE))},
    "a rollout pod's node dies": {"pods": (HEAD, WORKER, on_dead_node(ENGINE))},
    "a rollout pod restarts": {"pods": (HEAD, WORKER, restarted(ENGINE, "OOMKilled"))},
}


@pytest.mark.parametrize("case", NOT_FAILURES)
def test_what_ends_nothing(case):
    status = decide_with(RUNNING, **NOT_FAILURES[case]).status
    assert status.phase == "Running"
    assert status.attempts == RUNNING.status.attempts


EVICTING = after(replace(RUNNING, spec=NO_RETRIES, pods=(HEAD, leaving(WORKER, problem="EvictionByEvictionAPI"))))
HEAD_LEAVING = after(replace(RUNNING, pods=(leaving(HEAD), WORKER)))
PREEMPTIONS = {
    "saved": (EVICTING, ended("Stopped", "after step 3"), "(EvictionByEvictionAPI). after step 3"),
    "grace ran out": (EVICTING, {"pods": (HEAD,)}, "without a new checkpoint"),
    "failed in the save": (EVICTING, ended("Failed"), "without a new checkpoint"),
    "a leaving head": (HEAD_LEAVING, ended("Stopped") | {"job": RayJob()}, "head pod h was deleted. words"),
    "while the operator was away": (RUNNING, ended("Stopped") | {"pods": (HEAD, NEW_WORKER)}, "words"),
    "by the kubelet, which shows nothing yet": (RUNNING, ended("Stopped") | {"job": ACTIVE}, "words"),
    "before the job": (SUBMITTING, {"job": MISSING, "pods": (HEAD, leaving(WORKER))}, "before training"),
}


@pytest.mark.parametrize("case", PREEMPTIONS)
def test_a_preemption_restarts_at_once_and_for_free(case):
    base, changes, words = PREEMPTIONS[case]
    status = decide_with(base, spec=NO_RETRIES, **changes).status
    (attempt,) = status.attempts
    assert status.phase == "Recovering"
    assert attempt.outcome == "Stopped"
    assert attempt.cause == "Preempted"
    assert attempt.retry_at == NOW
    assert words in attempt.message
    assert status.retries.infrastructure == 0
    assert status.retries.application == 0


CASES = {
    "a leaving pod is waited for": (EVICTING, {}, "Recovering", STOP, "Saving a checkpoint"),
    "stopped while preempted": (EVICTING, {"spec": SUSPENDED}, "Suspending", STOP, "Saving a checkpoint"),
    "stopped, and then saved": (EVICTING, ended("Stopped") | {"spec": SUSPENDED}, "Suspending", DELETE, "words"),
    "finished while preempted": (EVICTING, ended("Succeeded"), "Succeeded", DELETE, "words"),
    "finished, and then lost a pod": (RUNNING, ended("Succeeded") | {"pods": (HEAD,)}, "Succeeded", DELETE, "words"),
}


@pytest.mark.parametrize("case", CASES)
def test_decision(case):
    expect(*CASES[case])


def test_the_end_of_a_traceback_is_kept_within_bounds():
    lines = [f"{number} {'x' * 500}" for number in range(30)]
    kept = after(replace(RUNNING, **ended("Failed", last_lines=lines))).last_attempt.last_lines
    assert kept == [line[:200] for line in lines[-MAX_LAST_LINES:]]


@pytest.mark.parametrize(
    ("seen", "may_go"),
    [
        ({"pods": (leaving(HEAD), WORKER)}, False),
        (ended("Stopped") | {"pods": (leaving(HEAD), WORKER), "job": ACTIVE}, True),
        (ended("Succeeded"), True),
        (ended("Succeeded") | {"job": ACTIVE}, False),
        (ACTOR_DIED, False),
    ],
)
def test_the_reporter_may_go_only_once_its_result_has_closed_the_attempt(seen, may_go):
    observed = replace(RUNNING, **seen)
    assert observed.reported_result_is_in(decide_with(observed).status) is may_go
