import json
import shlex
from pathlib import Path

import pytest

from nrl_api.protocol.job_config import JobConfig
from nrl_api.protocol.prestop import PreStopLock
from nrl_operator.manifests import jobs, objects
from nrl_operator.manifests.inputs import Owner, Site
from nrl_operator.manifests.merge import merge
from nrl_operator.policy.pod_state import PodState
from tests.support.common import PROGRAM, spec

OWNER = Owner("ns", "run", "uid-12345678")
DISRUPTED = {"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet"}]}
BUCKET = {"claimName": None, "uri": "s3://bucket/team/", "secretName": "keys"}
DEAD_NODE = "node.kubernetes.io/unreachable"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
GPUS = {"trainer": {"replicas": 2, "gpus": 8, "gpuType": "H100"}, "rollout": {"gpus": 4}}


def groups(site=None, avoided=(), **changes):
    cluster = objects.ray_cluster(OWNER, spec(**changes), site or Site(), 3, "secret", avoided)["spec"]
    return {"head": cluster["headGroupSpec"]} | {group["groupName"]: group for group in cluster["workerGroupSpecs"]}


def pods(site=None, **changes):
    return {role: group["template"]["spec"] for role, group in groups(site, **changes).items()}


def job_config(template):
    return JobConfig.model_validate_json(template["metadata"]["annotations"]["nrl.dev/assignment"])


def tolerated(pod):
    return [toleration.get("key") for toleration in pod["tolerations"]]


def ended(name, code):
    return {"name": name, "ready": False, "restartCount": 0, "state": {"terminated": {"exitCode": code}}}


def test_gpus_go_to_workers_only():
    by_role = pods(cluster=GPUS)
    limits = {role: pod["containers"][0]["resources"].get("limits") for role, pod in by_role.items()}
    assert limits == {"head": None, "trainer": {"nvidia.com/gpu": 8}, "rollout": {"nvidia.com/gpu": 4}}
    assert [pod.get("nodeSelector") for pod in by_role.values()] == [None, {"nvidia.com/gpu.product": "H100"}, None]
    assert ["nvidia.com/gpu" in tolerated(pod) for pod in by_role.values()] == [False, True, True]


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
    assert [volume["name"] for volume in pod["volumes"]] == ["nrl-storage", "nrl-door"]
    assert [mount["name"] for mount in pod["containers"][0]["volumeMounts"]] == [
        "nrl-storage",
        "nrl-door",
        "nrl-storage",
    ]


def test_a_claim_that_is_only_read_is_attached_read_only():
    def mount(path, claim, read_only):
        return {"mountPath": path, "readOnly": read_only, "persistentVolumeClaim": {"claimName": claim}}

    volumes = pods(mounts=[mount("/a", "a", True), mount("/b", "b", True), mount("/c", "b", False)])["trainer"][
        "volumes"
    ]
    claims = [volume["persistentVolumeClaim"] for volume in volumes if "persistentVolumeClaim" in volume]
    assert [claim.get("readOnly") for claim in claims] == [None, True, None]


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
    assert pod["schedulerName"] == "a"
    assert pod["priorityClassName"] == "b"
    assert tolerated(pod) == [DEAD_NODE, "site", "nvidia.com/gpu", "own"]
    assert pod["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 1, "rdma": 1}


def test_users_text_reaches_the_trainer_only_as_data():
    text = "$(HOME) `id` '\"\n"
    assert "HOME)" not in json.dumps(groups(data={"systemPrompt": text}))
    template = objects.preflight_pod(OWNER, spec(data={"systemPrompt": text}), Site(), 3)
    assert job_config(template).spec.data.system_prompt == text
    assert "HOME)" not in json.dumps(template["spec"])


def test_the_preflight_sees_what_the_head_does_but_takes_no_gpu_sidecar_or_token():
    sidecar = {"metadata": {"labels": {"team": "a"}}, "spec": {"containers": [{"name": "proxy", "image": "x"}]}}
    changes = {"cluster": GPUS | {"head": {"podTemplate": sidecar}}, "env": [{"name": "A", "value": "1"}]}
    pod = objects.preflight_pod(OWNER, spec(**changes), Site(), 3)
    head = pods(**changes)["head"]
    (container,) = pod["spec"]["containers"]
    ray = head["containers"][0]
    assert all(container[field] == ray[field] for field in ("image", "resources"))
    assert container["volumeMounts"][:-1] == ray["volumeMounts"]
    assert [variable["name"] for variable in ray["env"] if variable not in container["env"]] == ["RAY_AUTH_TOKEN"]
    assert PodState.of(pod | {"metadata": pod["metadata"] | {"uid": "u"}}).role == "preflight"
    assert pod["metadata"]["labels"]["team"] == "a"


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


@pytest.mark.parametrize(("checkpoints", "seconds"), [({}, 600), ({"gracePeriodSeconds": 45}, 45)])
def test_every_pod_has_time_to_save_and_waits_for_the_prestop_lock(checkpoints, seconds):
    by_role = groups(cluster=GPUS, checkpoints=checkpoints)
    lock_folder = jobs.job_config(OWNER, spec(), 1).door
    for group in by_role.values():
        pod = group["template"]["spec"]
        assert pod["terminationGracePeriodSeconds"] == seconds
        assert pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"] == PreStopLock(Path(lock_folder)).hook()
        assert all(
            {"name": "nrl-door", "mountPath": lock_folder} in container["volumeMounts"]
            for container in pod["containers"]
        )


def test_the_preflight_has_nothing_to_save():
    pod = objects.preflight_pod(OWNER, spec(cluster=GPUS), Site(), 3)["spec"]
    assert pod["terminationGracePeriodSeconds"] == 1
    assert "lifecycle" not in pod["containers"][0]


def test_pods_ask_autoscalers_to_leave_them_unless_the_user_says_otherwise():
    evict = "cluster-autoscaler.kubernetes.io/safe-to-evict"
    rollout = {"podTemplate": {"metadata": {"annotations": {evict: "true"}}}}
    notes = [group["template"]["metadata"]["annotations"] for group in groups(cluster={"rollout": rollout}).values()]
    assert [annotations[evict] for annotations in notes] == ["false", "false", "true"]
    assert [annotations["karpenter.sh/do-not-disrupt"] for annotations in notes] == ["true"] * 3


@pytest.mark.parametrize("place", ["tolerations", "podTemplate"])
@pytest.mark.parametrize(
    ("own", "seconds"),
    [
        ({"key": "pool", "operator": "Exists"}, 20),
        ({"operator": "Exists"}, 20),
        ({"key": DEAD_NODE, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 120}, 120),
        ({"key": DEAD_NODE, "operator": "Exists", "effect": "NoSchedule"}, 20),
    ],
)
def test_a_pod_leaves_a_dead_node_soon_unless_the_user_names_the_taint(place, own, seconds):
    trainer = {"tolerations": [own]} if place == "tolerations" else {"podTemplate": {"spec": {"tolerations": [own]}}}
    tolerations = pods(cluster={"trainer": trainer})["trainer"]["tolerations"]
    assert (
        next(toleration for toleration in tolerations if toleration.get("key") in (DEAD_NODE, None))[
            "tolerationSeconds"
        ]
        == seconds
    )
    assert own in tolerations


def test_workers_keep_off_avoided_nodes_under_each_of_the_users_terms():
    zone = {"matchExpressions": [{"key": "zone", "operator": "In", "values": ["a"]}]}
    named = {"key": "metadata.name", "operator": "In", "values": ["n1"]}
    affinity = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [zone, {"matchFields": [named]}]}}, "podAffinity": {}}
    cluster = {"trainer": {"podTemplate": {"spec": {"affinity": affinity}}}, "rollout": {}}
    assert pods(cluster=cluster)["trainer"]["affinity"] == affinity

    by_role = pods(cluster=cluster, avoided=["n1", "n2"])
    bans = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in ("n1", "n2")]
    terms = [zone | {"matchFields": bans}, {"matchFields": [named, *bans]}]
    assert by_role["trainer"]["affinity"] == affinity | {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}
    assert by_role["rollout"]["affinity"] == {
        "nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{"matchFields": bans}]}}
    }
    assert "affinity" not in by_role["head"]


@pytest.mark.parametrize("own", [None, [{"secretRef": {"name": "own"}}]])
def test_with_a_bucket_every_container_gets_the_keys_and_no_pod_a_claim(own):
    changes = {"storage": BUCKET, "cluster": GPUS, "envFrom": own}
    preflight = objects.preflight_pod(OWNER, spec(**changes), Site(), 3)
    reader = objects.reader_pod(OWNER, spec(**changes).document(), Site().reader)
    assert job_config(preflight).run_directory == "s3://bucket/team/runs/run-uid-1234"

    def sources(container):
        return [source for source in container["envFrom"] if not source.get("prefix", "").startswith("NRL_MASK_")]

    assert sources(preflight["spec"]["containers"][0])[:-1] == (own or [])
    for pod in [*pods(**changes).values(), preflight["spec"], reader["spec"]]:
        assert all(sources(container)[-1] == {"secretRef": {"name": "keys"}} for container in pod["containers"])
        assert not any("persistentVolumeClaim" in volume for volume in pod["volumes"])


def test_a_template_with_variables_of_its_own_keeps_the_keys():
    template = {"spec": {"containers": [{"name": "ray", "envFrom": [{"secretRef": {"name": "own"}}]}]}}
    (ray,) = pods(storage=BUCKET, cluster={"trainer": {"podTemplate": template}})["trainer"]["containers"]
    assert [source["secretRef"]["name"] for source in ray["envFrom"]] == ["own", "keys"]


def test_without_a_secret_the_pods_own_identity_is_used():
    head = pods(storage=BUCKET | {"secretName": None})["head"]
    assert not any("envFrom" in container for container in head["containers"])


def test_the_scale_patch_gives_the_cluster_that_the_new_spec_would():
    def cluster(replicas):
        built = objects.ray_cluster(OWNER, spec(cluster={"rollout": {"replicas": replicas}}), Site(), 3, "secret")
        return merge(built, {"metadata": {"uid": "cluster-1"}})

    patched = cluster(3)
    tested = []
    for operation in objects.scale_patch("cluster-1", 2, ["pod-c"], "rollout", 1):
        *parents, key = operation["path"].split("/")[1:]
        parent = patched
        for name in parents:
            parent = parent[int(name) if name.isdigit() else name]
        if operation["op"] == "test":
            assert parent[key] == operation["value"]
            tested.append(key)
        else:
            parent[key] = operation["value"]
    trainer, rollout = cluster(2)["spec"]["workerGroupSpecs"]
    assert patched["spec"]["workerGroupSpecs"] == [trainer, rollout | {"scaleStrategy": {"workersToDelete": ["pod-c"]}}]
    assert tested == ["uid", "groupName"]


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


def test_only_the_head_gets_the_keys_to_a_repository():
    by_role = pods(code={"git": {"url": "https://example.com/a.git", "secretName": "deploy"}})
    assert ["deploy" in json.dumps(pod) for pod in by_role.values()] == [True, False]


@pytest.mark.parametrize(("cpu", "offered"), [(None, "16"), ("15500m", "16"), (64, None)])
def test_nemo_rl_finds_two_of_rays_cpus_for_each_gpu(cpu, offered):
    trainer = groups(**PROGRAM, framework="nemo-rl", cluster={"trainer": {"gpus": 8, "cpu": cpu}})["trainer"]
    assert trainer["rayStartParams"].get("num-cpus") == offered


@pytest.mark.parametrize(("own", "expected"), [({}, "site"), ({"serviceAccountName": "own"}, "own")])
def test_the_reader_has_the_heads_cloud_identity(own, expected):
    site = Site(podTemplate={"spec": {"serviceAccountName": "site"}})
    run = spec(cluster={"head": {"podTemplate": {"spec": own}}}).document()
    assert objects.reader_pod(OWNER, run, site.reader)["spec"]["serviceAccountName"] == expected
