"""When the pods of an unreachable node are given up before Kubernetes evicts them."""

from dataclasses import replace

import pytest

from nrl_operator.controller.cache import Cache
from nrl_operator.policy.actions import ForceDeletePods
from nrl_operator.policy.node_state import NodeState
from nrl_operator.policy.observed import RayJob
from nrl_operator.policy.pod_state import PodState
from tests.support.operator.situations import ENGINE, HEAD, NOW, RUNNING, SILENT, WORKER, decide_with, ended

UNREACHABLE = NodeState(is_unreachable=True)
WORKER_IS_LOST = ended("Failed", cause="PodLost", address=WORKER.ip)


def node(ready):
    return {"metadata": {"name": "b"}, "status": {"conditions": [{"type": "Ready", "status": ready}]}}


@pytest.mark.parametrize(("ready", "is_unreachable"), [("Unknown", True), ("False", False), ("True", False)])
def test_a_node_is_unreachable_while_its_kubelet_does_not_report(ready, is_unreachable):
    assert UNREACHABLE.after(node(ready), NOW).is_unreachable is is_unreachable


def test_a_node_that_becomes_unreachable_wakes_its_runs_once():
    cache = Cache()
    labels = {"nrl.dev/run": "run"}
    metadata = {"name": "w", "namespace": "ns", "uid": "1", "labels": labels, "resourceVersion": "1"}
    cache.on_pod_event({"metadata": metadata, "spec": {"nodeName": "b"}})
    woken = [cache.on_node_event(node(ready), NOW) for ready in ("True", "Unknown", "Unknown", "True")]
    assert woken == [[], [("ns", "run")], [], []]
    assert not cache.nodes


@pytest.mark.parametrize(("dead_pod", "reports"), [(WORKER, WORKER_IS_LOST), (HEAD, SILENT)])
def test_a_silent_pod_on_an_unreachable_node_is_removed_with_its_neighbours(dead_pod, reports):
    neighbour = replace(ENGINE, node=dead_pod.node)
    decision = decide_with(RUNNING, nodes={dead_pod.node: UNREACHABLE}, pods=(HEAD, WORKER, neighbour), **reports)
    (attempt,) = decision.status.attempts
    assert attempt.cause == "NodeLost"
    assert attempt.node == dead_pod.node
    assert isinstance(decision.action, ForceDeletePods)
    assert [pod.name for pod in decision.action.pods] == [dead_pod.name, neighbour.name]


@pytest.mark.parametrize(
    ("unreachable_nodes", "reports"),
    [
        ("ab", {}),  # Only the kubelets are out of reach.
        ("", SILENT),
        ("", WORKER_IS_LOST),
        ("b", SILENT),
        ("a", WORKER_IS_LOST),
        ("a", SILENT | {"job": RayJob(is_strange_answer=True)}),
    ],
)
def test_neither_sign_is_enough_by_itself(unreachable_nodes, reports):
    decision = decide_with(RUNNING, nodes=dict.fromkeys(unreachable_nodes, UNREACHABLE), **reports)
    assert decision.status.attempts[-1].outcome is None
    assert decision.action is None


@pytest.mark.parametrize(
    ("limit", "cause"), [({"tolerationSeconds": 20}, "NodeLost"), ({"tolerationSeconds": 600}, None), ({}, None)]
)
def test_a_users_longer_toleration_is_respected(limit, cause):
    toleration = {"key": "node.kubernetes.io/unreachable", "operator": "Exists", "effect": "NoExecute"} | limit
    pod = PodState.of({"metadata": {"name": "h", "uid": "1"}, "spec": {"tolerations": [toleration]}})
    head = replace(HEAD, waits_for_dead_node=pod.waits_for_dead_node)
    decision = decide_with(RUNNING, nodes={"a": UNREACHABLE}, pods=(head, WORKER), **SILENT)
    assert decision.status.attempts[-1].cause == cause
