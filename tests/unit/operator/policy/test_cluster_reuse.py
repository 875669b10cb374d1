"""Pods that outlast their run, and the run that takes them over."""

from dataclasses import replace

import pytest

from nrl_operator.controller.tokens import Tokens
from nrl_operator.manifests import memory, objects
from nrl_operator.manifests.inputs import Owner, Site
from nrl_operator.policy import cluster_reuse
from nrl_operator.policy.actions import AdoptCluster, CreateCluster, ForceDeletePods, ReleaseCluster
from nrl_operator.policy.decide import decide
from nrl_operator.policy.observed import RayJob
from tests.support.common import PROGRAM, spec
from tests.support.operator.situations import (
    CHECK,
    CLUSTER,
    DELETE,
    HEAD,
    NEW,
    NOW,
    READY,
    RECOVERING,
    RUNNING,
    SILENT,
    STOP,
    SUBMIT,
    SUSPENDED,
    WORKER,
    action_type,
    after,
    at,
    decide_with,
    ended,
    expect,
    on_dead_node,
)

RELEASE = ReleaseCluster
ADOPT = AdoptCluster
KEEPING = spec(keepClusterSeconds=600, retries={"infrastructure": 0, "application": 0})
LIVE = after(replace(RUNNING, spec=KEEPING, pods=(HEAD, replace(WORKER, gpus=8))))
KEPT = after(replace(LIVE, **ended("Succeeded")), **SILENT)
HANDING_OVER = {"spec": SUSPENDED, "handing_over": True}
STOPPING = after(replace(RUNNING, **HANDING_OVER))
STOPPED = after(replace(STOPPING, **ended("Stopped")), **SILENT)
RELEASED = replace(CLUSTER, released_at=NOW, template_hash="same", sizing_hash=memory.sizing_hash(spec()), attempt="3")
NEXT = replace(NEW, owner=Owner("ns", "run", "run-2"), cluster=RELEASED, template_hash="same")
SUCCESSOR = after(NEXT, owner=Owner("ns", "run", "run-2", "run-1"), pods=(HEAD, WORKER))

CASES = {
    "succeeded": (LIVE, ended("Succeeded"), "Succeeded", None, True),
    "failed": (LIVE, ended("Failed", cause="BadInput"), "Failed", None, True),
    "a broken GPU": (LIVE, ended("Failed", cause="GpuFault"), "Failed", DELETE, False),
    "the job may live": (
        LIVE,
        {"pods": (HEAD, on_dead_node(WORKER)), "job": RayJob()},
        "Failed",
        ForceDeletePods,
        False,
    ),
    "not asked for": (RUNNING, ended("Succeeded"), "Succeeded", DELETE, False),
    "a plain stop": (STOPPING, ended("Stopped") | {"handing_over": False}, "Suspending", DELETE, False),
    "idle": (KEPT, {"now": at(599)}, "Succeeded", None, True),
    "idle for too long": (KEPT, {"now": at(600)}, "Succeeded", DELETE, False),
    "no longer wanted": (KEPT, {"spec": spec()}, "Succeeded", DELETE, False),
    "the TTL waits": (KEPT, {"spec": spec(keepClusterSeconds=600, ttlSecondsAfterFinished=0)}, "Succeeded", None, True),
    "asked to hand over": (KEPT, {"handing_over": True}, "Succeeded", RELEASE, True),
    "released": (KEPT, {"handing_over": True, "cluster": RELEASED}, "Succeeded", None, True),
    "a live run saves first": (RUNNING, HANDING_OVER, "Suspending", STOP, False),
    "and then hands over": (STOPPED, {}, "Suspending", RELEASE, True),
    "between two attempts": (RECOVERING, HANDING_OVER, "Suspending", RELEASE, True),
    "before it had a job": (READY, HANDING_OVER, "Suspending", RELEASE, True),
    "the plugin never came back": (STOPPED, {"cluster": RELEASED, "now": at(120)}, "Suspending", DELETE, False),
    "resumed instead": (STOPPED, {"cluster": RELEASED, "spec": spec()}, "Pending", DELETE, False),
    "other pods are needed": (NEXT, {"template_hash": "other"}, "Pending", DELETE, False),
    "they were sized for another model": (NEXT, {"spec": spec(model={"name": "org/other"})}, "Pending", DELETE, False),
    "a program takes them at any size": (NEXT, {"spec": spec(**PROGRAM)}, "Starting", None, False),
    "the next run is stopped": (NEXT, {"spec": SUSPENDED}, "Suspended", DELETE, False),
    "nothing was released": (NEXT, {"cluster": replace(RELEASED, released_at=None)}, "Pending", CHECK, False),
    "adopting": (SUCCESSOR, {}, "Starting", ADOPT, False),
    "adopted": (SUCCESSOR, {"cluster": replace(RELEASED, released_at=None)}, "Starting", SUBMIT, False),
    "gone meanwhile": (SUCCESSOR, {"cluster": None, "pods": ()}, "Pending", CreateCluster, False),
}


@pytest.mark.parametrize("case", CASES)
def test_decision(case):
    base, changes, phase, action, kept = CASES[case]
    expect(base, changes, phase, action, "")
    decision = decide_with(base, **changes)
    assert bool(decision.status.kept_cluster) is kept
    assert not kept or 0 < decision.requeue.seconds <= 300


def test_the_successor_says_whose_pods_it_takes_before_it_does():
    decision = decide(NEXT)
    assert action_type(decision) is None
    assert decision.status.pod_uid == "run-1"
    assert decision.status.attempts[0].checked is True


def test_idle_gpus_are_counted():
    usage = decide_with(after(replace(KEPT, now=at(300))), now=at(600)).status.usage
    assert usage.gpu_hours == pytest.approx(8 * 600 / 3600, abs=1e-5)
    assert usage.gpus is None


@pytest.mark.parametrize(
    ("cluster", "left"), [(RELEASED, 20), (CLUSTER, None), (None, None), (replace(RELEASED, deleting=True), None)]
)
def test_only_a_released_cluster_is_removed_for_want_of_a_run(cluster, left):
    assert cluster_reuse.seconds_left_unclaimed(cluster, at(100)) == left


@pytest.mark.parametrize(
    ("changes", "fits"),
    [
        ({"training": {"steps": 7}, "debug": True, "code": {"snapshot": "a" * 64, "packages": ["b"]}}, True),
        (PROGRAM, True),
        ({"cluster": {"rollout": {"replicas": 5}}}, True),
        ({"cluster": {"rollout": {}, "trainer": {"replicas": 2}}}, False),
        ({"image": "other"}, False),
        ({"env": [{"name": "A", "value": "1"}]}, False),
        ({"storage": {"claimName": "other"}}, False),
    ],
)
def test_which_runs_can_use_the_same_pods(changes, fits):
    base = {"cluster": {"rollout": {}}}
    assert (
        objects.template_hash(spec(**base), Site()) == objects.template_hash(spec(**base | changes), Site())
    ) is fits


def test_a_token_can_be_inherited_only_under_the_same_name_in_the_same_namespace():
    tokens = Tokens(b"key")
    successors = [Owner("ns", "run", "2", "1"), Owner("other", "run", "2", "1"), Owner("ns", "other", "2", "1")]
    assert [tokens.of(successor) == tokens.of(Owner("ns", "run", "1")) for successor in successors] == [
        True,
        False,
        False,
    ]
