from dataclasses import replace

import pytest

from nrl_api.rlprofile import ProfileSpec
from nrl_api.spec.pods import READ_ONLY_CACHE_VARIABLE
from nrl_api.status import FrozenProfile, Status
from nrl_operator.controller import profiles
from nrl_operator.manifests import objects
from nrl_operator.manifests.inputs import Owner, Site
from nrl_operator.policy.decide import decide
from nrl_operator.policy.spec_changes import spec_hash
from tests.support.bad_specs.sites import SANDBOX
from tests.support.common import spec
from tests.support.operator import situations
from tests.support.operator.situations import action_type

OWNER = Owner("ns", "run", "uid-12345678")
GPUS = {"trainer": {"gpus": 4}}
FULL_PROFILE = {
    "image": "site",
    "imagePullSecrets": ["pull"],
    "nodeSelector": {"pool": "ml", "zone": "a"},
    "tolerations": [{"key": "ml", "operator": "Exists"}],
    "gpuPods": {"nodeSelector": {"fabric": "ib"}, "podTemplate": {"metadata": {"annotations": {"networks": "ib"}}}},
    "rdma": {"resources": {"rdma/ib": 1}, "resourcesPerGpu": {"example.com/efa": 4}},
    "podSecurity": "privileged",
    "env": [
        {"name": "NCCL_DEBUG", "value": "WARN"},
        {"name": "https_proxy", "value": "proxy"},
        {"name": "AWS_REGION", "value": "a"},
    ],
    "modelCache": {"claimName": "models", "subPath": "hub"},
    "mirrors": {"huggingFace": "https://hub.example", "python": "https://index.example/simple"},
    "caBundle": {"configMap": "trust"},
    "user": {"uid": 5, "gid": 6},
    "fsGroup": 6,
    "serviceAccountName": "runs",
    "storage": {"claimName": "shared"},
    "queue": "team",
    "priority": "low",
    "topologyKey": "rack",
    "computeDomain": True,
}


def templates(profile=FULL_PROFILE, **changes):
    site = Site().with_profile(ProfileSpec.model_validate(profile))
    cluster = objects.ray_cluster(OWNER, site.profile.fill(spec(**changes)), site, 1, "token")["spec"]
    return cluster["headGroupSpec"]["template"]["spec"], cluster["workerGroupSpecs"][0]["template"]["spec"]


def variables(container):
    return {variable["name"]: variable.get("value") for variable in container["env"]}


def claims(pod):
    return [
        volume["persistentVolumeClaim"]["claimName"] for volume in pod["volumes"] if "persistentVolumeClaim" in volume
    ]


def test_every_pod_gets_the_site_and_only_those_with_gpus_the_fabric():
    head, trainer = templates(cluster=GPUS, storage=None)
    for pod in (head, trainer):
        ray = pod["containers"][0]
        security = pod["securityContext"]
        assert ray["image"] == "site"
        assert pod["serviceAccountName"] == "runs"
        assert pod["imagePullSecrets"] == [{"name": "pull"}]
        assert [security[key] for key in ("runAsUser", "runAsGroup", "fsGroup", "runAsNonRoot")] == [5, 6, 6, True]
        assert claims(pod) == ["shared", "models"]
        assert pod["automountServiceAccountToken"] is False
        environment = variables(ray)
        mounts = {mount["mountPath"]: mount for mount in ray["volumeMounts"]}
        assert environment["NCCL_DEBUG"] == "WARN"
        assert environment["HF_ENDPOINT"] == "https://hub.example"
        assert environment["HOME"] == "/tmp"
        assert mounts[environment["HF_HUB_CACHE"]]["subPath"] == "hub"
        assert environment["SSL_CERT_FILE"].removesuffix("/ca.crt") in mounts
    assert head["nodeSelector"] == FULL_PROFILE["nodeSelector"]
    assert trainer["nodeSelector"] == FULL_PROFILE["nodeSelector"] | {"fabric": "ib"}
    assert [toleration["key"] for toleration in trainer["tolerations"]][1:] == ["ml", "nvidia.com/gpu"]
    assert trainer["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 4, "rdma/ib": 1, "example.com/efa": 16}
    assert trainer["containers"][0]["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert head["containers"][0]["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert variables(head["containers"][1]).keys() >= {"https_proxy", "AWS_REGION", "AWS_CA_BUNDLE", "GIT_SSL_CAINFO"}


def test_the_runs_own_values_win():
    own = {"image": "mine", "queue": "other", "env": [{"name": "NCCL_DEBUG", "value": "INFO"}]}
    cluster = {
        "trainer": {"gpus": 1, "nodeSelector": {"zone": "b"}},
        "computeDomain": False,
        "topology": {"key": "row"},
    }
    _, trainer = templates(cluster=cluster, **own)
    ray = trainer["containers"][0]
    assert ray["image"] == "mine"
    assert variables(ray)["NCCL_DEBUG"] == "INFO"
    assert trainer["nodeSelector"]["zone"] == "b"
    filled = ProfileSpec.model_validate(FULL_PROFILE).fill(spec(cluster=cluster, **own))
    assert filled.queue == "other"
    assert filled.priority == "low"
    assert filled.storage.claim_name == "nrl-workspace"
    assert filled.cluster.compute_domain is False
    assert filled.cluster.topology.key == "row"


def test_they_also_win_over_the_profiles_template():
    ray = {"name": "ray", "image": "site", "resources": {"requests": {"memory": "64Gi", "cpu": "9"}}}
    profile = {"podTemplate": {"spec": {"containers": [ray], "terminationGracePeriodSeconds": 5}}}
    _, trainer = templates(profile, image="mine", cluster={"trainer": {"memory": "16Gi"}})
    (ray,) = trainer["containers"]
    assert ray["image"] == "mine"
    assert ray["resources"]["requests"] == {"cpu": "9", "memory": "16Gi"}
    assert trainer["terminationGracePeriodSeconds"] == 600


@pytest.mark.parametrize(
    "profile",
    [
        {"env": [{"name": "HTTPS_PROXY", "value": "http://me:hunter2@proxy"}]},
        {"podTemplate": {"spec": {"containers": [{"name": "ray", "env": [{"name": "HF_TOKEN", "value": "hunter2"}]}]}}},
    ],
)
def test_a_secret_in_a_profile_never_reaches_a_status(profile):
    choice = profiles.freeze("ns", {}, Status(), {"spec": profile})
    assert choice.frozen is None
    assert "needs valueFrom" in choice.problem
    assert "hunter2" not in choice.problem


def test_a_run_without_gpus_gets_the_cpu_image_and_no_compute_domain():
    _, trainer = templates(FULL_PROFILE | {"cpuImage": "small"})
    assert trainer["containers"][0]["image"] == "small"
    assert trainer.get("resourceClaims") is None


def test_one_claim_is_one_volume_whoever_names_it():
    mount = {"mountPath": "/models", "persistentVolumeClaim": {"claimName": "models"}}
    assert claims(templates(mounts=[mount])[1]) == ["nrl-workspace", "models"]
    assert claims(templates(storage={"claimName": "models"})[1]) == ["models"]


def test_the_reader_reaches_the_storage_as_the_run_does():
    reader = Site().with_profile(ProfileSpec.model_validate(FULL_PROFILE)).reader
    pod = objects.reader_pod(OWNER, spec().document(), reader, writing=True)["spec"]
    assert pod["serviceAccountName"] == "runs"
    assert pod["nodeSelector"] == FULL_PROFILE["nodeSelector"]
    assert pod["securityContext"]["runAsUser"] == 5
    assert pod["securityContext"]["fsGroup"] == 6
    (container,) = pod["containers"]
    assert "AWS_CA_BUNDLE" in variables(container)
    assert {mount["name"] for mount in container["volumeMounts"]} == {volume["name"] for volume in pod["volumes"]}


@pytest.mark.parametrize(
    ("moment", "settled"),
    [("NEW", False), ("CHECKING", True), ("RUNNING", True), ("RECOVERING", True), ("STOPPED", True), ("HELD", False)],
)
def test_a_profile_is_read_only_before_a_launch_or_a_resume(moment, settled):
    observed = getattr(situations, moment)
    assert profiles.is_frozen(observed.spec.document(), observed.status) == settled


def test_a_resumed_run_takes_the_edited_profile_but_keeps_its_storage():
    assert not profiles.is_frozen(spec().document(), situations.STOPPED.status)
    status = Status(profile=FrozenProfile(name="default", spec={"storage": {"claimName": "old"}, "queue": "old"}))
    edited = profiles.freeze("ns", {}, status, {"spec": {"storage": {"claimName": "new"}, "queue": "new"}}).spec
    assert edited.storage.claim_name == "old"
    assert edited.queue == "new"
    assert profiles.freeze("ns", {}, status, None).spec.document()["storage"] == {"claimName": "old"}


def test_a_profile_that_was_stored_with_ipc_lock_still_opens():
    stored = {"rdma": {"resources": {"rdma/ib": 1}, "ipcLock": True}, "podSecurity": "privileged"}
    frozen = profiles.ProfileChoice(FrozenProfile(name="default", spec=stored))
    assert frozen.spec.rdma.resources == {"rdma/ib": 1}
    assert profiles.freeze("ns", {}, Status(), {"spec": stored}).spec == frozen.spec


def test_a_named_profile_is_waited_for_and_the_default_is_not():
    assert profiles.freeze("ns", {}, Status(), None) == profiles.ProfileChoice(None)
    problem = profiles.freeze("ns", {"profile": "h100"}, Status(), None).problem
    decision = decide(replace(situations.NEW, spec=spec(storage=None), profile_problem=problem))
    assert decision.status.phase == "Pending"
    assert action_type(decision) is None
    assert decision.status.attempts == []
    assert "Waiting for the RLProfile h100" in decision.status.message
    assert decision.requeue.seconds


def test_a_profile_past_its_size_is_named():
    large = {"spec": {"env": [{"name": name, "value": "x" * 20_000} for name in "AB"]}}
    assert "may have 32768 bytes" in profiles.freeze("ns", {}, Status(), large).problem


def test_gpu_type_goes_by_the_profiles_label():
    _, trainer = templates({"gpuTypeLabel": "example.com/gpu"}, cluster={"trainer": {"gpus": 1, "gpuType": "h100"}})
    assert trainer["nodeSelector"] == {"example.com/gpu": "h100"}


def test_each_namespace_gets_a_prefix_of_its_own_and_keeps_it():
    stored = {"spec": {"storage": {"uri": "s3://bucket/nrl/", "secretName": "keys"}}}
    first = profiles.freeze("team-a", {}, Status(), stored)
    assert first.spec.storage.document() == {"uri": "s3://bucket/nrl/namespaces/team-a", "secretName": "keys"}
    assert profiles.freeze("team-b", {}, Status(), stored).spec.storage.uri == "s3://bucket/nrl/namespaces/team-b"
    assert profiles.freeze("team-a", {}, Status(profile=first.frozen), stored) == first


def test_a_run_from_before_the_prefixes_keeps_its_directory_and_its_attempt():
    stored = {"storage": {"uri": "s3://bucket/nrl"}, "user": {"uid": 5, "gid": 6}}
    status = Status(profile=FrozenProfile(name="default", spec=stored))
    live = profiles.ProfileChoice(status.profile)
    resumed = profiles.freeze("team-a", {}, status, {"spec": stored})
    for choice in (live, resumed):
        filled = choice.spec.fill(spec(storage=None, services=[SANDBOX], env=[{"name": "A", "value": "$(B)"}]))
        assert OWNER.run_directory(filled.storage) == "s3://bucket/nrl/runs/run-uid-1234"
        assert spec_hash(filled) == "8911db27b875d1a4"  # As nrl 0.1.0 recorded it. Another would restart a live run.


@pytest.mark.parametrize(
    ("mounts", "attached_read_only"),
    [(None, True), ([{"mountPath": "/models", "persistentVolumeClaim": {"claimName": "models"}}], None)],
)
def test_a_read_only_cache_is_read_and_downloads_go_elsewhere(mounts, attached_read_only):
    for pod in templates({"modelCache": {"claimName": "models", "readOnly": True}}, mounts=mounts):
        ray = pod["containers"][0]
        environment = variables(ray)
        assert "HF_HUB_CACHE" not in environment
        assert {"name": "nrl-models", "mountPath": environment[READ_ONLY_CACHE_VARIABLE], "readOnly": True} in ray[
            "volumeMounts"
        ]
        (volume,) = (volume for volume in pod["volumes"] if volume["name"] == "nrl-models")
        assert volume["persistentVolumeClaim"].get("readOnly") is attached_read_only
