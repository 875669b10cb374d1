import json
import shlex

import pytest

from nrl_api.assignment import Assignment
from nrl_operator.manifests import objects
from nrl_operator.manifests.inputs import Owner, Site
from nrl_operator.manifests.merge import merge
from nrl_operator.pod_state import PodState
from tests.support import spec

OWNER = Owner("ns", "run", "uid-12345678")
DISRUPTED = {"conditions": [{"type": "DisruptionTarget", "status": "True"}]}
GPUS = {"trainer": {"replicas": 2, "gpus": 8, "gpuType": "H100"}, "rollout": {"gpus": 4}}


def groups(site=None, **changes):
    cluster = objects.ray_cluster(OWNER, spec(**changes), site or Site(), 3, "secret")["spec"]
    return {"head": cluster["headGroupSpec"]} | {group["groupName"]: group for group in cluster["workerGroupSpecs"]}


def pods(site=None, **changes):
    return {role: group["template"]["spec"] for role, group in groups(site, **changes).items()}


def ended(name, code):
    return {"name": name, "ready": False, "restartCount": 0, "state": {"terminated": {"exitCode": code}}}


def test_gpus_go_to_workers_only():
    found = pods(cluster=GPUS)
    limits = {role: pod["containers"][0]["resources"].get("limits") for role, pod in found.items()}
    assert limits == {"head": None, "trainer": {"nvidia.com/gpu": 8}, "rollout": {"nvidia.com/gpu": 4}}
    assert [pod.get("nodeSelector") for pod in found.values()] == [None, {"nvidia.com/gpu.product": "H100"}, None]
    assert ["tolerations" in pod for pod in found.values()] == [False, True, True]


def test_a_pod_offers_ray_a_place_for_each_rank():
    trainer = groups(cluster=GPUS)["trainer"]
    assert json.loads(*shlex.split(trainer["rayStartParams"]["resources"])) == {"nrl-trainer": 8}
    assert trainer["replicas"] == 2


@pytest.mark.parametrize(
    ("changes", "image"), [({}, Site().cpu_image), ({"cluster": GPUS}, Site().cuda_image), ({"image": "own"}, "own")]
)
def test_all_pods_run_one_image(changes, image):
    assert {pod["containers"][0]["image"] for pod in pods(**changes).values()} == {image}


def test_every_pod_gets_the_users_environment_and_mounts_and_no_credentials():
    changes = {
        "env": [{"name": "HF_HOME", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}],
        "envFrom": [{"secretRef": {"name": "s"}}],
        "mounts": [{"mountPath": "/code", "readOnly": True, "configMap": {"name": "c"}}],
    }
    for pod in pods(cluster=GPUS, **changes).values():
        ray = pod["containers"][0]
        assert [variable for variable in ray["env"] if variable["name"] == "HF_HOME"] == changes["env"]
        assert ray["envFrom"] == changes["envFrom"]
        assert {"name": "mount-0", "mountPath": "/code", "readOnly": True} in ray["volumeMounts"]
        assert {"name": "mount-0", "configMap": {"name": "c"}} in pod["volumes"]
        assert pod["automountServiceAccountToken"] is False


def test_a_claim_that_is_mounted_twice_is_one_volume():
    mounts = [{"mountPath": "/data", "subPath": "data", "persistentVolumeClaim": {"claimName": "nrl-workspace"}}]
    pod = pods(mounts=mounts)["trainer"]
    assert [volume["name"] for volume in pod["volumes"]] == ["nrl-storage"]
    assert [mount["name"] for mount in pod["containers"][0]["volumeMounts"]] == ["nrl-storage"] * 2


def test_a_claim_that_is_only_read_is_attached_read_only():
    def mount(path, claim, read_only):
        return {"mountPath": path, "readOnly": read_only, "persistentVolumeClaim": {"claimName": claim}}

    volumes = pods(mounts=[mount("/a", "a", True), mount("/b", "b", True), mount("/c", "b", False)])["trainer"][
        "volumes"
    ]
    assert [volume["persistentVolumeClaim"].get("readOnly") for volume in volumes] == [None, True, None]


@pytest.mark.parametrize(("memory", "store"), [("5Gi", 2 * 2**30), ("2.5G", 10**9), ("1Ti", 8 * 2**30)])
def test_rays_object_store_fits_the_pod(memory, store):
    assert groups(cluster={"trainer": {"memory": memory}})["trainer"]["rayStartParams"]["object-store-memory"] == str(
        store
    )


def test_the_site_comes_first_and_the_users_template_last():
    site = Site.model_validate(
        {"podTemplate": {"spec": {"tolerations": [{"key": "site"}], "priorityClassName": "a", "schedulerName": "a"}}}
    )
    template = {
        "spec": {"priorityClassName": "b", "containers": [{"name": "ray", "resources": {"limits": {"rdma": 1}}}]}
    }
    pod = pods(site, cluster={"trainer": {"gpus": 1, "tolerations": [{"key": "own"}], "podTemplate": template}})[
        "trainer"
    ]
    assert (pod["schedulerName"], pod["priorityClassName"]) == ("a", "b")
    assert [toleration["key"] for toleration in pod["tolerations"]] == ["site", "nvidia.com/gpu", "own"]
    assert pod["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 1, "rdma": 1}


def test_users_text_reaches_the_trainer_only_as_data():
    text = "$(HOME) `id` '\"\n"
    template = groups(data={"systemPrompt": text})["head"]["template"]
    (annotation,) = template["metadata"]["annotations"].values()
    assert Assignment.model_validate_json(annotation).spec == spec(data={"systemPrompt": text})
    assert "HOME)" not in json.dumps(template["spec"])


def test_the_preflight_sees_what_the_head_does_but_takes_no_gpu_sidecar_or_token():
    sidecar = {"metadata": {"labels": {"team": "a"}}, "spec": {"containers": [{"name": "proxy", "image": "x"}]}}
    changes = {"cluster": GPUS | {"head": {"podTemplate": sidecar}}, "env": [{"name": "A", "value": "1"}]}
    pod, head = objects.preflight_pod(OWNER, spec(**changes), Site(), 3), pods(**changes)["head"]
    (container,), ray = pod["spec"]["containers"], head["containers"][0]
    assert all(container[field] == ray[field] for field in ("image", "volumeMounts", "resources"))
    assert [variable["name"] for variable in ray["env"] if variable not in container["env"]] == ["RAY_AUTH_TOKEN"]
    assert (
        PodState.of(pod | {"metadata": pod["metadata"] | {"uid": "u"}}).role,
        pod["metadata"]["labels"]["team"],
    ) == ("preflight", "a")


@pytest.mark.parametrize(
    ("status", "code"),
    [
        ({"containerStatuses": [ended("ray", 1)]}, 1),
        ({"containerStatuses": [ended("mesh", 1)], "phase": "Running"}, None),
        ({"initContainerStatuses": [ended("fetch", 2)], "phase": "Failed"}, 2),
        ({"containerStatuses": [ended("ray", 137)], "phase": "Failed", "reason": "Evicted"} | DISRUPTED, None),
        ({"phase": "Failed", "reason": "OutOfcpu"}, None),
        ({"phase": "Failed", "reason": "DeadlineExceeded"}, "DeadlineExceeded"),
    ],
)
def test_only_a_pods_own_end_counts_as_its_exit(status, code):
    end = PodState.of({"metadata": {"name": "p", "uid": "u"}, "spec": {}, "status": status}).exit
    assert (end and (end.code or end.reason)) == code


def test_merging():
    base = {"a": {"b": 1, "c": 2}, "args": ["x"], "env": [{"name": "A", "value": "1"}, {"name": "B"}]}
    patch = {"a": {"b": None}, "args": ["y"], "env": [{"name": "C"}, {"name": "A", "valueFrom": {}}]}
    expected = {"a": {"c": 2}, "args": ["y"], "env": [{"name": "A", "valueFrom": {}}, {"name": "B"}, {"name": "C"}]}
    assert merge(base, patch) == expected
    assert base["a"] == {"b": 1, "c": 2}


@pytest.mark.parametrize(
    ("container", "problem"),
    [
        ({"state": {"waiting": {"reason": "ContainerCreating"}}}, None),
        ({"state": {"terminated": {"exitCode": 0, "reason": "Completed"}}}, None),
        (
            {
                "state": {"waiting": {"reason": "CrashLoopBackOff"}},
                "lastState": {"terminated": {"exitCode": 137, "reason": "OOMKilled"}},
            },
            "its container ray exited with code 137 (OOMKilled)",
        ),
    ],
)
def test_a_pods_problem(container, problem):
    status = {"containerStatuses": [{"name": "ray", "ready": False, "restartCount": 0} | container]}
    assert PodState.of({"metadata": {"name": "p", "uid": "u"}, "spec": {}, "status": status}).problem == problem
