"""The arithmetic behind `doctor`: quantities, the scheduler's rules, packing and quotas."""

from collections import Counter
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubectl_nrl.doctor import placement
from kubectl_nrl.doctor.pod_models import Node, PodSet, PodSpec
from kubectl_nrl.doctor.quota import exceeded_limits
from nrl_api.schema import quantity
from tests.support.plugin.doctor_world import GPU, PRODUCT, named, node


def container(**requests):
    return {"resources": {"requests": requests}}


def pod(cpu=1, gpus=0, **fields):
    return PodSpec.model_validate({"containers": [container(cpu=cpu, **{GPU: gpus})], **fields})


def requiring(*terms):
    return {
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    }


def term(key, operator, *values, of="matchExpressions"):
    return {of: [{"key": key, "operator": operator, "values": values}]}


@pytest.mark.parametrize(
    ("text", "thousandths"),
    [
        (2, 2000),
        ("250m", 250),
        (".1", 100),
        ("1n", 1),
        ("1k", 10**6),
        ("1.5Ki", 1536000),
        ("12e3", 12 * 10**6),
        ("1E", 10**21),
    ],
)
def test_quantities(text, thousandths):
    assert quantity.parse(text) == thousandths


@given(st.integers(0, 10**9))
def test_cores_are_shown_exactly(amount):
    assert quantity.parse(quantity.show("cpu", amount)) == amount


def test_init_containers_sidecars_and_overhead_count_as_for_the_scheduler():
    sidecar = container(cpu=2, memory=1) | {"restartPolicy": "Always"}
    spec = pod(1, initContainers=[container(cpu=6), sidecar, container(cpu=5)], overhead={"cpu": "100m"})
    assert spec.requests == {"cpu": 7100, "memory": 1000, "pods": 1000}
    assert pod(1, resources={"requests": {"cpu": 3}}).requests["cpu"] == 3000


@pytest.mark.parametrize(
    ("fields", "fits"),
    [
        ({}, True),
        ({"nodeName": "b"}, False),
        (requiring(term(PRODUCT, "In", "7", "9")), False),
        (requiring(term(PRODUCT, "In", "7"), term(PRODUCT, "Gt", "7")), True),
        (requiring(term(PRODUCT, "Lt", "8")), False),
        (requiring(term("zone", "NotIn", "a")), True),
        (requiring(term("zone", "Exists")), False),
        (requiring(term("zone", "DoesNotExist")), True),
        (requiring(term("metadata.name", "NotIn", "a", of="matchFields")), False),
        (requiring({}), False),
        ({"tolerations": []}, False),
        ({"tolerations": [{"key": "team", "value": "rl"}]}, True),
        ({"tolerations": [{"key": "team", "value": "web"}]}, False),
        ({"tolerations": [{"key": "team", "operator": "Exists", "effect": "NoExecute"}]}, False),
    ],
)
def test_a_pod_fits_or_there_is_a_reason(fields, fits):
    taints = [{"key": "team", "value": "rl", "effect": "NoSchedule"}, {"key": "spot", "effect": "PreferNoSchedule"}]
    spec = pod(**{"tolerations": [{"operator": "Exists"}]} | fields)
    tainted_node = Node.from_object(node("a", "8", taints=taints))
    assert placement.fits(spec, tainted_node) == fits
    assert len(list(placement.unschedulable_reasons(PodSet("trainer", 1, spec), [tainted_node]))) == (not fits)


def test_a_cordoned_node_suits_a_pod_but_is_out_of_service():
    taint = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}
    cordoned = Node.from_object(node("a", unschedulable=True, taints=[taint]))
    assert placement.fits(pod(), cordoned)
    assert not cordoned.in_service


@given(
    st.lists(st.tuples(st.integers(1, 2), st.integers(1, 4), st.integers(0, 2)), min_size=1, max_size=3),
    st.lists(st.tuples(st.integers(2, 9), st.integers(0, 5)), max_size=3),
)
def test_packing_agrees_with_trying_every_placement(shapes, sizes):
    pod_sets = [PodSet(str(index), replicas, pod(cpu, gpus)) for index, (replicas, cpu, gpus) in enumerate(shapes)]
    nodes = [Node.from_object(node(str(index), gpus=gpus, cpu=cpu)) for index, (cpu, gpus) in enumerate(sizes)]
    pods = [pod_set.pod for pod_set in pod_sets for _ in range(pod_set.replicas)]

    def is_feasible(assigned_nodes):
        requested = {candidate.name: Counter() for candidate in nodes}
        for spec, assigned_node in zip(pods, assigned_nodes, strict=True):
            requested[assigned_node.name] += spec.requests
        return all(requested[candidate.name] <= candidate.allocatable for candidate in nodes)

    assert placement.fit_together(pod_sets, nodes) == any(map(is_feasible, product(nodes, repeat=len(pods))))


def test_packing_finds_what_filling_one_node_after_another_would_miss():
    pod_sets = [PodSet("head", 1, pod(2)), PodSet("trainer", 2, pod(4)), PodSet("rollout", 2, pod(3))]
    assert placement.fit_together(pod_sets, [Node.from_object(node("a", cpu=9)), Node.from_object(node("b", cpu=7))])
    assert not placement.fit_together(
        pod_sets, [Node.from_object(node("a", cpu=15)), Node.from_object(node("b", cpu=1))]
    )


@pytest.mark.parametrize(
    ("spec", "used", "verdicts"),
    [
        ({"hard": {"cpu": "9", "pods": "3", f"requests.{GPU}": "4", "limits.cpu": "0"}}, {}, []),
        ({"hard": {"requests.cpu": "8999m", "count/pods": "2", "secrets": "0"}}, {}, ["problem"] * 3),
        ({"hard": {f"requests.{GPU}": "8"}}, {f"requests.{GPU}": "5"}, ["warning"]),
        ({"hard": {"configmaps": "1"}}, {"configmaps": "2"}, []),
        ({"hard": {"pods": "0"}, "scopes": ["Terminating"]}, {}, []),
        ({"hard": {"pods": "0"}, "scopes": ["NotTerminating", "NotBestEffort"]}, {}, ["problem"]),
        *(
            ({"hard": {"pods": "1"}, "scopeSelector": {"matchExpressions": [scope]}}, {}, verdicts)
            for operator, verdicts in (("In", ["problem"]), ("NotIn", []))
            for scope in [{"scopeName": "PriorityClass", "operator": operator, "values": ["high"]}]
        ),
    ],
)
def test_quotas(spec, used, verdicts):
    pod_sets = [PodSet("head", 1, pod(1)), PodSet("trainer", 2, pod(4, 2, priorityClassName="high"))]
    quota = named("team", spec=spec, status={"used": used})
    assert [finding.verdict for finding in exceeded_limits(quota, pod_sets)] == verdicts
