"""What a sandbox pod gets, whom the NetworkPolicies let through, and what Kueue is shown."""

import json

import pytest

from nrl_api.protocol.sandbox_pods import AGENT_PORT, PROBE_PORT
from nrl_api.rlprofile import ProfileSpec
from nrl_operator.manifests import objects, sandboxes
from nrl_operator.manifests.inputs import Owner, Site
from nrl_operator.policy.cluster_state import ClusterState
from nrl_operator.policy.pod_state import PodState
from nrl_pod.sandbox.wire import KEY_VARIABLE
from tests.support.common import spec

OWNER = Owner("ns", "run", "run-uid")


def sandbox_pod(run, site=None, row_image=None):
    return sandboxes.pod(OWNER, sandboxes.template(OWNER, run, site or Site()), "cluster-uid", 3, row_image)


def test_a_sandbox_has_nothing_of_the_run():
    secret = {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "key"}}}
    run = spec(sandbox={}, env=[secret], envFrom=[{"secretRef": {"name": "keys"}}])
    pod = sandbox_pod(run, Site(podTemplate={"spec": {"serviceAccountName": "trainer"}}))
    assert "keys" not in json.dumps(pod)
    assert "serviceAccountName" not in pod["spec"]
    assert pod["spec"]["automountServiceAccountToken"] is False
    assert pod["spec"]["enableServiceLinks"] is False
    assert pod["spec"]["securityContext"]["runAsUser"] == 1000
    assert pod["spec"]["dnsPolicy"] == "None"
    assert all("emptyDir" in volume for volume in pod["spec"]["volumes"])
    for container in pod["spec"]["initContainers"] + pod["spec"]["containers"]:
        assert container["image"] == Site().operator_image
        assert container["securityContext"]["readOnlyRootFilesystem"] is True
    assert [owner["uid"] for owner in pod["metadata"]["ownerReferences"]] == ["cluster-uid"]


def test_the_fields_reach_the_pod():
    patch = {"spec": {"containers": [{"name": "sandbox", "imagePullPolicy": "Always"}]}}
    placement = {"nodeSelector": {"pool": "cpu"}, "tolerations": [{"key": "cpu"}], "podTemplate": patch}
    settings = {"image": "mine:1", "cpu": 2, "memory": "4Gi", "runtimeClassName": "gvisor", "allowEgress": True}
    pod = sandbox_pod(spec(sandbox=settings | placement))
    (container,) = pod["spec"]["containers"]
    assert container["image"] == "mine:1"
    assert {"name": KEY_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}} in container["env"]
    assert container["imagePullPolicy"] == "Always"
    assert container["resources"]["requests"] == {"cpu": 2, "memory": "4Gi"}
    assert f"--memory={4 * 2**30}" in container["command"]
    assert pod["spec"]["runtimeClassName"] == "gvisor"
    assert pod["spec"]["nodeSelector"] == {"pool": "cpu"}
    assert {"key": "cpu"} in pod["spec"]["tolerations"]
    assert "dnsPolicy" not in pod["spec"]


def test_a_rows_image_is_known_even_if_a_webhook_rewrites_it():
    pod = sandbox_pod(spec(sandbox={"imageColumn": "image"}), row_image="task:1")
    assert pod["spec"]["containers"][0]["image"] == "task:1"
    assert pod["spec"]["initContainers"][0]["image"] == Site().operator_image
    pod["spec"]["containers"][0]["image"] = "mirror/task:1"
    pod["metadata"]["uid"] = "u"
    state = PodState.of(pod)
    assert (state.role, state.slot, state.row_image) == ("sandbox", 3, "task:1")


def selects(selector, labels):
    expressions = selector.get("matchExpressions", ())
    meets_expressions = all(
        (labels.get(rule["key"]) in rule["values"]) == (rule["operator"] == "In") for rule in expressions
    )
    return selector["matchLabels"].items() <= labels.items() and meets_expressions


def is_allowed(policies, source, target, port):
    """Applies NetworkPolicies as Kubernetes defines them, to two pods of one namespace."""

    def applying(direction, labels):
        return [
            policy
            for policy in policies
            if direction in policy["policyTypes"] and selects(policy["podSelector"], labels)
        ]

    def lets_in(rule):
        has_port = "ports" not in rule or port in [entry["port"] for entry in rule["ports"]]
        return has_port and any(selects(peer["podSelector"], source) for peer in rule["from"])

    guards = applying("Ingress", target)
    is_let_in = not guards or any(lets_in(rule) for policy in guards for rule in policy["ingress"])
    return is_let_in and not applying("Egress", source)


@pytest.mark.parametrize(
    ("source", "target", "port", "without_egress", "with_egress"),
    [
        ("head", "sandbox", AGENT_PORT, True, True),
        ("episodes", "sandbox", AGENT_PORT, True, True),
        ("rewards", "sandbox", AGENT_PORT, True, True),
        ("head", "sandbox", 8000, False, False),
        ("service", "sandbox", AGENT_PORT, False, False),
        ("sandbox", "sandbox", AGENT_PORT, False, False),
        ("another run", "sandbox", AGENT_PORT, False, False),
        ("operator", "sandbox", 8790, False, False),
        ("operator", "head", 8790, True, True),
        ("sandbox", "head", 6379, False, False),
        ("sandbox", "head", PROBE_PORT, False, True),
        ("sandbox", "trainer", PROBE_PORT, False, False),
        ("sandbox", "service", 8000, False, False),
        ("sandbox", "a stranger", 53, False, True),
        ("trainer", "head", 6379, True, True),
    ],
)
def test_who_reaches_whom(source, target, port, without_egress, with_egress):
    for allow_egress, expected in ((False, without_egress), (True, with_egress)):
        run = spec(sandbox={"allowEgress": allow_egress})
        others = {
            "sandbox": sandbox_pod(run)["metadata"]["labels"],
            "another run": {"nrl.dev/uid": "other", "nrl.dev/role": "head"},
            "operator": Site().peers.operator["podSelector"]["matchLabels"],
            "a stranger": {"app": "dns"},
        }
        labels = [others.get(role, OWNER.labels | {"nrl.dev/role": role}) for role in (source, target)]
        documents = objects.cluster_prerequisites(OWNER, run, Site(), "t")
        policies = [document["spec"] for document in documents if document["kind"] == "NetworkPolicy"]
        assert is_allowed(policies, *labels, port) == expected


@pytest.mark.parametrize(("scheduler", "is_reserved"), [(None, True), ("kueue", True), ("volcano", False)])
def test_kueue_is_shown_a_group_of_which_kuberay_makes_no_pod(scheduler, is_reserved):
    site = Site().with_profile(ProfileSpec(scheduler=scheduler))
    groups = objects.ray_cluster(OWNER, spec(sandbox={"size": 5}), site, 1, "t")["spec"]["workerGroupSpecs"]
    counts = {group["groupName"]: (group["replicas"], group["maxReplicas"]) for group in groups}
    assert counts == {"trainer": (1, 1)} | ({"sandboxes": (5, 0)} if is_reserved else {})


def test_sandboxes_go_to_the_nodes_of_the_flavor_that_kueue_chose():
    run = spec(sandbox={"nodeSelector": {"pool": "cpu"}})
    cluster = objects.ray_cluster(OWNER, run, Site(), 1, "t")
    cluster["metadata"]["uid"] = "c"
    cluster["spec"]["suspend"] = False
    reserved = cluster["spec"]["workerGroupSpecs"][-1]["template"]["spec"]
    reserved["nodeSelector"] = reserved["nodeSelector"] | {"flavor": "spot"}
    reserved["tolerations"] = [*reserved["tolerations"], {"key": "spot"}]
    template = sandboxes.template(OWNER, run, Site())
    placed = sandboxes.with_admitted_placement(template, ClusterState.of(cluster).sandbox_placement)["spec"]
    assert placed["nodeSelector"] == {"pool": "cpu", "flavor": "spot"}
    assert placed["tolerations"] == reserved["tolerations"]
