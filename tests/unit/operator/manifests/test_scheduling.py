"""The labels are those of Kueue 0.17 and of KubeRay 1.5's batch schedulers."""

import json
import shlex

import pytest

from nrl_api.rlprofile import ProfileSpec
from nrl_operator.manifests import objects, services
from nrl_operator.manifests.inputs import Owner, Peers, Site
from tests.support.bad_specs.sites import SANDBOX
from tests.support.common import spec

OWNER = Owner("ns", "run", "uid-12345678")
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
LABELS = {
    "kueue": {"kueue.x-k8s.io/queue-name": "team", "kueue.x-k8s.io/priority-class": "high"},
    "volcano": {"volcano.sh/queue-name": "team", "ray.io/priority-class-name": "high"},
    "kai": {"kai.scheduler/queue": "team"},
    "yunikorn": {
        "yunikorn.apache.org/queue": "team",
        "yunikorn.apache.org/app-id": "nrl-uid-12345678-1",
        "ray.io/gang-scheduling-enabled": "true",
    },
}


def cluster(scheduler=None, **changes):
    return objects.ray_cluster(
        OWNER, spec(**changes), Site().with_profile(ProfileSpec(scheduler=scheduler)), 1, "token"
    )


def foreign_labels(ray_cluster):
    return {
        key: value for key, value in ray_cluster["metadata"]["labels"].items() if not key.startswith(("nrl", "app."))
    }


def groups(**changes):
    return {group["groupName"]: group for group in cluster(**changes)["spec"]["workerGroupSpecs"]}


@pytest.mark.parametrize("scheduler", LABELS)
def test_a_queue_and_a_priority_for(scheduler):
    ray_cluster = cluster(scheduler, queue="team", priority="high")
    assert foreign_labels(ray_cluster) == LABELS[scheduler]
    pod = ray_cluster["spec"]["workerGroupSpecs"][0]["template"]["spec"]
    assert pod.get("priorityClassName") == (None if scheduler == "kueue" else "high")


def test_without_a_scheduler_all_get_the_queue_and_without_a_queue_the_pods_get_the_priority():
    every = {key: value for labels in LABELS.values() for key, value in labels.items() if value != "high"}
    assert foreign_labels(cluster(queue="team")) == every
    ray_cluster = cluster(priority="high")
    assert foreign_labels(ray_cluster) == {}
    assert ray_cluster["spec"]["headGroupSpec"]["template"]["spec"]["priorityClassName"] == "high"


def test_pods_are_not_handed_over_across_queues_or_services():
    variants = [{}, {"queue": "a"}, {"queue": "b"}, {"services": [SANDBOX]}, {"services": [SANDBOX | {"image": "b"}]}]
    assert len({objects.template_hash(spec(**changes), Site()) for changes in variants}) == len(variants)


def test_each_segment_is_a_group_that_keeps_to_itself():
    by_name = groups(cluster={"trainer": {"replicas": 6}, "rollout": {}, "topology": {"key": "rack", "segment": 2}})
    assert list(by_name) == ["trainer", "rollout", "trainer-2", "trainer-3"]
    assert "affinity" not in by_name.pop("rollout")["template"]["spec"]
    for number, group in enumerate(by_name.values(), 1):
        (term,) = group["template"]["spec"]["affinity"]["podAffinity"][REQUIRED]
        selector = term["labelSelector"]["matchLabels"].items()
        assert [peer for peer in by_name.values() if selector <= peer["template"]["metadata"]["labels"].items()] == [
            group
        ]
        resources = json.loads(*shlex.split(group["rayStartParams"]["resources"]))
        assert term["topologyKey"] == "rack"
        assert group["replicas"] == 2
        assert resources["nrl-segment"] == number


def test_without_segments_all_workers_with_models_keep_together():
    by_name = groups(cluster={"rollout": {}, "rewards": {}, "topology": {"key": "rack"}})
    trainer, rollout, rewards = (group["template"]["spec"].get("affinity") for group in by_name.values())
    assert trainer == rollout != rewards
    assert "topology.key: required" in spec(cluster={"topology": {}}).cluster_errors()[0]


def test_pods_with_gpus_claim_the_channel_of_a_domain_that_the_run_owns():
    hardware = {"trainer": {"gpus": 4, "resourceClaims": ["nic"]}, "rewards": {}, "computeDomain": True}
    domain = objects.cluster_prerequisites(OWNER, spec(cluster=hardware), Site(), "token")[-1]
    assert domain["kind"] == "ComputeDomain"
    assert domain["metadata"]["ownerReferences"][0]["uid"] == OWNER.uid
    trainer, rewards = (group["template"]["spec"] for group in groups(cluster=hardware).values())
    sources = {claim["name"]: claim["resourceClaimTemplateName"] for claim in trainer["resourceClaims"]}
    assert list(sources.values()) == ["nic", domain["spec"]["channel"]["resourceClaimTemplate"]["name"]]
    assert [claim["name"] for claim in trainer["containers"][0]["resources"]["claims"]] == list(sources)
    assert "resourceClaims" not in rewards


def test_a_service_gets_nothing_of_the_runs():
    profile = ProfileSpec.model_validate({"serviceAccountName": "runs", "env": [{"name": "A", "value": "b"}]})
    run = spec(services=[SANDBOX | {"command": ["echo", "$(HOME)"]}], env=[{"name": "C", "value": "d"}])
    (name,) = services.pod_names(OWNER, run)
    pod = services.pod(OWNER, run, Site().with_profile(profile), name, "cluster-1")
    assert not pod["spec"].keys() & {"volumes", "serviceAccountName"}
    (container,) = pod["spec"]["containers"]
    assert [variable["name"] for variable in container["env"]] == ["NVIDIA_VISIBLE_DEVICES"]
    assert container["command"] == ["echo", "$$(HOME)"]
    assert [(owner["kind"], owner["uid"]) for owner in pod["metadata"]["ownerReferences"]] == [
        ("RayCluster", "cluster-1")
    ]


def test_the_longest_names_fit():
    owner = Owner("ns", "r" * 53, "u" * 36)
    run = spec(services=[SANDBOX | {"name": "s" * 20, "replicas": 64}])
    assert max(map(len, [owner.unique_name, *services.pod_names(owner, run)])) <= 63


def test_the_policy_lets_in_the_run_the_operator_and_prometheus():
    def rules(site):
        (policy,) = (
            document
            for document in objects.cluster_prerequisites(OWNER, spec(), site, "token")
            if document["kind"] == "NetworkPolicy"
        )
        return [(rule["from"], [port["port"] for port in rule.get("ports", ())]) for rule in policy["spec"]["ingress"]]

    no_service = {"matchExpressions": [{"key": "nrl.dev/role", "operator": "NotIn", "values": ["service", "sandbox"]}]}
    own = [{"podSelector": {"matchLabels": {"nrl.dev/uid": OWNER.uid}} | no_service}]
    peers = Peers()
    assert rules(Site()) == [(own, []), ([peers.operator], [8265, 8790]), (peers.prometheus, [8790])]
    assert rules(Site(peers=Peers(prometheus=[]))) == rules(Site())[:2]
    assert len(objects.cluster_prerequisites(OWNER, spec(), Site(networkPolicy=False), "token")) == 1
