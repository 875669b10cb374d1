"""Runs that wait, and say why. The nodes' GPUs exist only for the scheduler, so these runs never start."""

import json

import pytest

from e2e.cluster import addons
from e2e.cluster.shell import WORKSPACE, kubectl, until
from e2e.runs import PROJECT
from nrl_operator.manifests.merge import merge
from tests.support.common import AS_PROGRAM, tiny_model

NO_IMAGE = "localhost/absent:1"
NEVER_PULL = {"podTemplate": {"spec": {"containers": [{"name": "ray", "imagePullPolicy": "Never"}]}}}
# Nothing is pulled, so that no test reaches for a registry.
UNSTARTABLE = {"image": NO_IMAGE, "cluster": {"head": NEVER_PULL, "trainer": NEVER_PULL}}
UNSTARTABLE_PROGRAM = UNSTARTABLE | AS_PROGRAM  # It has no preflight, so its Ray pods are made.


@pytest.fixture
def gpu_nodes():
    nodes = dict(zip(("A100", "H100"), kubectl("get", "nodes", "--output=name").split(), strict=True))

    def offer(count):
        for node in nodes.values():
            amounts = {"nvidia.com/gpu": count}
            patch = json.dumps({"status": {"capacity": amounts, "allocatable": amounts}})
            kubectl("patch", node, "--subresource=status", "--type=merge", f"--patch={patch}")

    for product, node in nodes.items():
        kubectl("label", node, f"nvidia.com/gpu.product={product}", "--overwrite")
    kubectl("taint", *nodes["H100"].split("/"), "nvidia.com/gpu=present:NoSchedule", "--overwrite")
    offer("8")
    yield {product: node.removeprefix("node/") for product, node in nodes.items()}
    offer(None)
    kubectl("taint", *nodes["H100"].split("/"), "nvidia.com/gpu-")
    kubectl("label", "nodes", "--all", "nvidia.com/gpu.product-")


@pytest.mark.slow
def test_gpu_pods_land_only_on_nodes_of_their_type(gpu_nodes, new_run):
    idle = {"spec": {"containers": [{"name": "ray", "image": NO_IMAGE, "imagePullPolicy": "Never"}]}}
    workers = {"replicas": 2, "gpus": 4, "cpu": "10m", "memory": "4Gi", "podTemplate": idle}
    cluster = {"trainer": workers | {"gpuType": "H100"}, "rollout": workers | {"gpuType": "A100"}}
    run = new_run("gpus", cluster=cluster).apply()
    assert run.wait_for_phase("Starting")["attempts"][0]["checked"]
    until("the preflight pod to go", lambda: len(run.objects("pods")) == 5)
    placed = sorted((pod["metadata"]["labels"]["nrl.dev/role"], pod["spec"]["nodeName"]) for pod in run.objects("pods"))
    a100, h100 = gpu_nodes.values()
    assert placed == [("head", a100), ("rollout", a100), ("rollout", a100), ("trainer", h100), ("trainer", h100)]

    for name, product, words in (("full", "H100", "Insufficient nvidia.com/gpu"), ("other", "B200", "node affinity")):
        waiting = new_run(name, cluster={"trainer": workers | {"gpuType": product}}, **AS_PROGRAM).apply()
        assert waiting.wait_for_message(words)["phase"] == "Pending"


@pytest.mark.slow
def test_a_family_that_megatron_lacks_is_refused_before_any_gpu_is_asked_for(new_run):
    folder = tiny_model(WORKSPACE / PROJECT / "gpt2", "gpt2")
    (folder / "model.safetensors").chmod(0o644)
    changes = {"model": {"name": str(folder.relative_to(WORKSPACE))}, "training": {"backend": "megatron"}}
    run = new_run("family", cluster={"trainer": {"gpus": 2}}, **changes).apply()
    status = run.wait_for_phase("Failed")
    assert status["message"].startswith("spec.training.backend: megatron cannot train")
    assert status["message"].endswith("this model is gpt2; use fsdp")
    assert run.objects("rayclusters,secrets") == []
    run.wait_until_pods_are_gone()
    assert run.nrl("logs", run.name) == f"The preflight failed: {status['message']}\n"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"storage": {"claimName": "absent"}}, 'persistentvolumeclaim "absent" not found'),
        ({"cluster": {"head": {"cpu": 999}, "trainer": {"cpu": 999}}}, "Insufficient cpu"),
        (merge(UNSTARTABLE, {"cluster": {"trainer": {"gpus": 1}}}), "Waiting for the preflight pod"),
        (UNSTARTABLE_PROGRAM, f'ErrImageNeverPull: Container image "{NO_IMAGE}" is not present'),
        ({"mounts": [{"mountPath": "/a", "secret": {"secretName": "absent"}}]}, 'secret "absent" not found'),
        ({"envFrom": [{"configMapRef": {"name": "absent"}}]}, 'configmap "absent" not found'),
    ],
    ids=["claim", "scheduler", "preflight", "image", "mount", "env"],
)
def test_a_run_that_waits_says_why(new_run, request, changes, words):
    run = new_run(request.node.callspec.id, **changes).apply()
    assert run.wait_for_message(words)["phase"] in ("Pending", "Starting")
    assert words in run.nrl("logs", run.name, code=1)


@pytest.mark.parametrize("resource", ["pods", "secrets"])
def test_a_quota_is_named_and_the_run_goes_on_once_it_is_lifted(new_run, resource):
    addons.namespace_for_runs("test-quota")
    run = new_run(f"quota-{resource}", "test-quota", **UNSTARTABLE_PROGRAM)
    run.kubectl("delete", "quota", "--all")
    run.kubectl("create", "quota", "none", f"--hard={resource}=0")
    until("the quota to count", lambda: run.kubectl("get", "quota/none", "--output=jsonpath={.status.used}"))
    run.apply().wait_for_message("exceeded quota: none")
    run.kubectl("delete", "quota/none")
    run.wait_for_phase("Starting")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"storage": None}, "spec.storage.claimName"),
        ({"cluster": {"trainer": {"podTemplate": {"spec": {"hostNetwrk": True}}}}} | AS_PROGRAM, "hostNetwrk"),
    ],
    ids=["no-storage", "template"],
)
def test_a_run_that_cannot_start_fails_and_takes_no_pods(new_run, request, changes, words):
    run = new_run(request.node.callspec.id, **changes).apply()
    assert words in run.wait_for_phase("Failed")["message"]
    assert run.objects("pods,rayclusters") == []
