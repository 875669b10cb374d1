"""The smallest restart that will do, and never beside the old job."""

from dataclasses import replace

import pytest

from nrl_operator.policy.actions import CreatePreflight, ForceDeletePods, ScaleRollout, StopJob
from nrl_operator.policy.decide import decide
from nrl_operator.policy.observed import RayJob
from tests.support.common import spec
from tests.support.operator.situations import (
    ACTIVE,
    CHECKED,
    CHECKING,
    CLUSTER,
    CREATE,
    DELETE,
    ENGINE,
    GONE,
    HEAD,
    LEAVING,
    MISSING,
    NEW,
    PREFLIGHT_POD,
    RECOVERING,
    RUNNING,
    SILENT,
    STOP,
    SUBMIT,
    SUBMITTING,
    SUSPENDED,
    WORKER,
    action_type,
    after,
    at,
    decide_with,
    ended,
    expect,
    leaving,
    on_dead_node,
    passed,
    restarted,
    run_up,
)

NEW_HEAD = replace(HEAD, uid="head-2")
BROKEN_GPU = after(replace(RUNNING, **ended("Failed", cause="GpuFault", address=WORKER.ip)))
UNCONFIRMED = after(replace(SUBMITTING, job=MISSING, pods=(HEAD,)))
RAY_RESTARTED = after(replace(RUNNING, pods=(restarted(HEAD), WORKER)))
WARM = after(RECOVERING, **SILENT)

CASES = {
    "the job is over": (RECOVERING, {}, "Recovering", None, "same cluster"),
    "the job lives": (RECOVERING, {"job": ACTIVE}, "Recovering", StopJob, "Ending its job"),
    "the job may live": (RECOVERING, {"job": RayJob()}, "Recovering", StopJob, "Ending its job"),
    "the job will not end": (RECOVERING, {"job": ACTIVE, "now": at(121)}, "Recovering", DELETE, "old pods"),
    "the head is new": (RECOVERING, SILENT | {"pods": (NEW_HEAD, WORKER)}, "Recovering", None, "same cluster"),
    "the head is leaving": (RECOVERING, SILENT | {"pods": (leaving(HEAD),)}, "Recovering", StopJob, ""),
    "a new Ray has no job": (RAY_RESTARTED, {"job": MISSING}, "Recovering", None, "same cluster"),
    "a new Ray got the job": (RAY_RESTARTED, {"job": ACTIVE}, "Recovering", StopJob, ""),
    "a submission may yet land": (UNCONFIRMED, {}, "Recovering", DELETE, "old pods"),
    "a GPU failed": (BROKEN_GPU, {}, "Recovering", DELETE, "old pods"),
    "the cluster is going": (RECOVERING, {"cluster": replace(CLUSTER, deleting=True)}, "Recovering", None, "old pods"),
    "its pods are still there": (RECOVERING, {"cluster": None}, "Recovering", None, "old pods"),
    "all is gone": (RECOVERING, GONE, "Recovering", CREATE, "for KubeRay"),
    "stopped": (RECOVERING, {"spec": SUSPENDED}, "Suspending", DELETE, "old pods"),
    "edited unseen": (RECOVERING, {"spec": spec(image="other")}, "Suspending", None, "old pods"),
    "and needs other pods": (
        after(replace(RECOVERING, spec=spec(image="other"))),
        {"template_hash": "other"},
        "Pending",
        DELETE,
        "old pods",
    ),
    "the pods are healthy": (WARM, {}, "Recovering", SUBMIT, "Submitting"),
    "a trainer is missing": (WARM, {"pods": (HEAD,)}, "Recovering", None, "1 of 2"),
    "an old trainer is leaving": (WARM, {"pods": (HEAD, WORKER, leaving(WORKER, uid="0"))}, "Recovering", None, "Wait"),
    "training again": (run_up(WARM), {}, "Running", None, "Training"),
}


@pytest.mark.parametrize("case", CASES)
def test_decision(case):
    expect(*CASES[case])


@pytest.mark.parametrize(("world", "cluster"), [({}, 1), (GONE, 2)])
def test_the_next_attempt_says_where_it_comes_from(world, cluster):
    attempt = decide_with(RECOVERING, **world).status.attempts[-1]
    assert attempt.number == 2
    assert attempt.restart is True
    assert attempt.cluster == cluster
    assert attempt.resumed_from == 2


def test_a_restart_that_was_called_off_does_not_hold_up_the_resume():
    stopped = after(replace(RECOVERING, spec=SUSPENDED), spec=spec(), **GONE)
    expect(stopped, {}, "Pending", CreatePreflight, "Checking")


def test_the_preflight_is_not_repeated():
    running = run_up(replace(CHECKED, preflights=()))
    expect(after(replace(running, **GONE)), {}, "Recovering", CREATE, "for KubeRay")


def test_a_node_whose_gpu_failed_is_avoided_until_the_run_is_stopped():
    assert after(replace(RUNNING, **ended("Failed", cause="Crashed", address=WORKER.ip))).status.avoided_nodes == []
    again = run_up(after(replace(BROKEN_GPU, **GONE)))
    again = after(replace(again, **ended("Failed", cause="GpuFault", address=WORKER.ip)))
    assert again.status.avoided_nodes == ["b"]
    assert after(after(replace(again, spec=SUSPENDED, **GONE))).status.avoided_nodes == []


@pytest.mark.parametrize(
    ("base", "changes", "removed"),
    [
        (RUNNING, {"pods": (HEAD, WORKER, on_dead_node(ENGINE))}, True),
        (RUNNING, {"pods": (HEAD, on_dead_node(WORKER))}, True),
        (LEAVING, {"cluster": None, "pods": (leaving(WORKER),), "now": at(630)}, False),
        (LEAVING, {"cluster": None, "pods": (leaving(WORKER),), "now": at(631)}, True),
        (after(replace(RUNNING, **ended("Succeeded"))), {"cluster": None, "pods": (on_dead_node(WORKER),)}, True),
        (CHECKING, {"preflights": (on_dead_node(PREFLIGHT_POD),)}, True),
        (RUNNING, {"pods": (HEAD, WORKER, replace(on_dead_node(ENGINE), grace_ends=None))}, False),
    ],
)
def test_a_pod_that_no_kubelet_will_finish_is_removed_by_force(base, changes, removed):
    decision = decide_with(base, **changes)
    assert (action_type(decision) is ForceDeletePods) == removed
    assert decision.requeue.seconds


def engines(replicas, **changes):
    return spec(cluster={"rollout": {"replicas": replicas}}, **changes)


TWO = {
    "cluster": replace(CLUSTER, rollout_replicas=2),
    "pods": (HEAD, WORKER, ENGINE, replace(ENGINE, uid="engine-2")),
}
SPLIT = run_up(after(replace(NEW, spec=engines(2))), **TWO)


@pytest.mark.parametrize(
    ("changes", "phase", "action"),
    [
        ({}, "Running", None),
        ({"spec": engines(3)}, "Running", ScaleRollout),
        ({"spec": engines(1)}, "Running", ScaleRollout),
        ({"spec": engines(3), "save_request": "a"}, "Running", ScaleRollout),
        ({"spec": engines(3), "cluster": replace(TWO["cluster"], deleting=True)}, "Running", None),
        ({"spec": engines(3, suspend=True)}, "Suspending", STOP),
        ({"spec": engines(2, retries={"application": 9}, ttlSecondsAfterFinished=5)}, "Running", None),
    ],
)
def test_live_edits_need_no_restart(changes, phase, action):
    expect(SPLIT, changes, phase, action, "")


def test_only_a_restart_goes_ahead_with_some_of_its_rollout_pods():
    partial = {"cluster": TWO["cluster"], "pods": (HEAD, WORKER, ENGINE, leaving(ENGINE, uid="engine-2"))}
    expect(passed(after(replace(NEW, spec=engines(2)))), partial, "Pending", None, "3 of 4")
    warm = after(after(replace(SPLIT, **ended("Failed"))), **SILENT, **partial)
    assert action_type(decide(warm)) == SUBMIT
    assert decide(warm).status.rollout_pods == 1
    expect(warm, {"pods": (HEAD, WORKER)}, "Recovering", None, "2 of 4")
