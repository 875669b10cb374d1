"""Nodes that are about to go, as each cloud marks them."""

from dataclasses import replace

import pytest

from nrl_api import names
from nrl_operator.controller.cache import Cache
from nrl_operator.policy.actions import VacateNodes
from nrl_operator.policy.decide import decide
from nrl_operator.policy.node_state import NodeState
from tests.support.operator.situations import (
    CHECKING,
    CREATING,
    ENGINE,
    HEAD,
    NO_RETRIES,
    NOW,
    PREFLIGHT_POD,
    READY,
    RUNNING,
    SILENT,
    STOP,
    WORKER,
    action_type,
    after,
    at,
    decide_with,
    ended,
    leaving,
    on_dead_node,
    restarted,
    run_up,
)

UNDER_NOTICE = NodeState(notice="has the taint karpenter.sh/disrupted", noticed_at=NOW)
FRUGAL = replace(RUNNING, spec=NO_RETRIES)


def node(name="b", labels=None, taint=None, condition=None, **metadata):
    return {
        "metadata": {"name": name, "labels": labels or {}, **metadata},
        "spec": {"taints": [{"key": taint, "effect": "NoSchedule"}]} if taint else {},
        "status": {"conditions": [condition] if condition else []},
    }


@pytest.mark.parametrize(
    ("shown", "goes"),
    [
        (node(taint="karpenter.sh/disrupted"), True),
        (node(taint="aws-node-termination-handler/spot-itn"), True),
        (node(taint="cloud.google.com/impending-node-termination"), True),
        (node(taint="remediator.kubernetes.azure.com/unschedulable"), True),
        (node(condition={"type": "PreemptionScheduled", "status": "True"}), True),
        (node(condition={"type": "Ready", "status": "False", "message": "node is shutting down"}), True),
        (node(deletionTimestamp="2026-01-01T00:00:00Z"), True),
        (node(), False),
        (node(taint="node.kubernetes.io/unschedulable"), False),
        (node(taint="aws-node-termination-handler/rebalance-recommendation"), False),
        (node(taint="kubernetes.azure.com/scalesetpriority"), False),
        (node(condition={"type": "PreemptionScheduled", "status": "False"}), False),
        (node(condition={"type": "Ready", "status": "Unknown", "message": "Kubelet stopped posting"}), False),
    ],
)
def test_what_is_a_notice(shown, goes):
    assert bool(NodeState().after(shown, NOW).notice) is goes


@pytest.mark.parametrize(
    ("labels", "spot"),
    [
        ({"karpenter.sh/capacity-type": "spot"}, True),
        ({"eks.amazonaws.com/capacityType": "SPOT"}, True),
        ({"cloud.google.com/gke-spot": "true"}, True),
        ({"kubernetes.azure.com/scalesetpriority": "spot"}, True),
        ({"karpenter.sh/capacity-type": "on-demand"}, False),
    ],
)
def test_what_is_a_spot_node(labels, spot):
    assert NodeState().after(node(labels=labels), NOW).spot is spot


def test_a_notice_wakes_the_runs_on_that_node_once_and_outlasts_the_node():
    cache = Cache()
    for run, place in (("here", "b"), ("there", "c")):
        metadata = {"namespace": "ns", "name": run, "uid": run, "resourceVersion": "1"}
        cache.on_pod_event({"metadata": metadata | {"labels": {names.RUN_LABEL: run}}, "spec": {"nodeName": place}})
    assert cache.on_node_event(node(), NOW) == []
    assert cache.nodes == {}

    tainted = node(taint="karpenter.sh/disrupted")
    assert cache.on_node_event(tainted, NOW) == [("ns", "here")]
    assert cache.on_node_event(tainted, at(120), deleted=True) == []
    assert cache.nodes["b"].noticed_at == NOW

    assert cache.on_node_event(node("c"), at(4000), deleted=True) == [("ns", "there")]
    assert set(cache.nodes) == {"c"}


@pytest.mark.parametrize("pod", [HEAD, WORKER], ids=["head", "trainer"])
def test_a_notice_makes_the_pod_leave_and_the_run_save(pod):
    noticed = replace(FRUGAL, nodes={pod.node: UNDER_NOTICE})
    assert action_type(decide(noticed)) is VacateNodes
    assert decide(noticed).action.pods == (pod,)

    told = after(noticed, pods=tuple(leaving(other) if other is pod else other for other in noticed.pods))
    assert action_type(decide(told)) is STOP
    status = decide_with(told, **ended("Stopped", "Stopped after step 3")).status
    assert status.attempts[-1].cause == "Preempted"
    assert status.attempts[-1].message.endswith("has the taint karpenter.sh/disrupted. Stopped after step 3")
    assert status.retries.infrastructure == 0


def test_a_pod_under_notice_gets_no_job():
    assert decide(READY).status.attempts[-1].head
    decision = decide_with(READY, nodes={WORKER.node: UNDER_NOTICE})
    assert action_type(decision) is VacateNodes
    assert decision.status.attempts[-1].head is None


SHUT_DOWN = replace(restarted(WORKER), ended=True, ready=False, problem="Terminated")


@pytest.mark.parametrize(
    ("state", "seen"),
    [
        (UNDER_NOTICE, {"pods": (HEAD, SHUT_DOWN)}),
        (UNDER_NOTICE, {"pods": (HEAD, on_dead_node(WORKER))}),
        (UNDER_NOTICE, ended("Failed", cause="GpuFault")),
        (NodeState(spot=True), {"pods": (HEAD, on_dead_node(WORKER))}),
        (NodeState(spot=True), SILENT | {"pods": (HEAD, on_dead_node(WORKER))}),
    ],
    ids=["shut down", "gone before the save", "peers fail", "no notice", "no notice and no answer"],
)
def test_a_reclaimed_node_takes_no_retry(state, seen):
    status = decide_with(FRUGAL, nodes={"b": state}, **seen).status
    assert status.phase == "Recovering"
    assert status.attempts[-1].cause == "Preempted"
    assert status.retries.infrastructure == 0


def test_a_pods_own_fault_on_a_spot_node_still_counts():
    evicted = replace(WORKER, ended=True, ready=False, problem="Evicted: disk")
    status = decide_with(RUNNING, nodes={"b": NodeState(spot=True)}, pods=(HEAD, evicted)).status
    assert status.retries.infrastructure == 1


@pytest.mark.parametrize(
    ("nodes_afterwards", "cause", "retries"),
    [
        ({}, "Preempted", 0),
        ({"b": NodeState(spot=True, removed_at=NOW)}, "Preempted", 0),
        ({"b": NodeState(spot=True)}, "PodLost", 1),
    ],
    ids=["the node is unknown", "the node was removed", "the node is still there"],
)
def test_a_pod_that_vanished_unobserved_is_free_only_if_its_spot_node_did_too(nodes_afterwards, cause, retries):
    on_spot = run_up(CREATING, nodes={"b": NodeState(spot=True)})
    assert on_spot.open_attempt.spot_nodes == ["b"]
    status = decide_with(on_spot, nodes=nodes_afterwards, pods=(HEAD,)).status
    assert status.phase == "Recovering"
    assert status.attempts[-1].cause == cause
    assert status.retries.infrastructure == retries
    assert status.attempts[-1].spot_nodes is None


def test_a_run_goes_on_while_a_new_operator_has_not_listed_the_nodes():
    on_spot = run_up(CREATING, nodes={"b": NodeState(spot=True)})
    assert decide_with(on_spot, nodes={}).status.phase == "Running"


def test_a_crash_counts_while_a_new_operator_has_not_listed_the_nodes():
    on_spot = run_up(CREATING, nodes={"b": NodeState(spot=True)})
    status = decide_with(on_spot, nodes={}, pods=(restarted(HEAD), WORKER)).status
    assert status.attempts[-1].outcome == "Failed"
    assert status.attempts[-1].cause != "Preempted"


def test_a_rollout_pod_or_a_preflight_leaves_without_ending_the_attempt():
    training = decide_with(RUNNING, pods=(HEAD, WORKER, ENGINE, replace(ENGINE, node="d")), nodes={"c": UNDER_NOTICE})
    assert action_type(training) is VacateNodes
    assert training.status.phase == "Running"
    checking = decide_with(CHECKING, preflights=(replace(PREFLIGHT_POD, node="c"),), nodes={"c": UNDER_NOTICE})
    assert action_type(checking) is VacateNodes
    assert checking.status.attempts[-1].outcome is None


def test_a_pod_that_came_after_the_notice_stays():
    decision = decide_with(RUNNING, pods=(HEAD, replace(WORKER, created_at=at(5))), nodes={"b": UNDER_NOTICE})
    assert action_type(decision) is None
    assert decision.status.phase == "Running"


@pytest.mark.parametrize(
    "pods",
    [
        (ENGINE,),
        (replace(ENGINE, role="rewards"), replace(ENGINE, node="d")),
        (replace(ENGINE, role="service", name="run-a-0"), replace(ENGINE, role="service", name="run-b-0", node="d")),
    ],
    ids=["rollout", "rewards", "service"],
)
def test_a_run_saves_and_waits_for_free_when_the_last_pod_of_a_kind_is_reclaimed(pods):
    noticed = after(replace(FRUGAL, pods=(HEAD, WORKER, *pods), nodes={"c": UNDER_NOTICE}))
    assert noticed.open_attempt.stop_requested_at == NOW
    status = decide_with(noticed, **ended("Failed", cause="Stalled")).status
    assert status.phase == "Recovering"
    assert status.attempts[-1].cause == "Preempted"
