"""`doctor` on the label that `gpuType` selects by, against a stand-in for kubectl."""

import pytest

from nrl_operator.manifests.merge import merge
from tests.support.bad_specs.sites import profile
from tests.support.plugin.doctor_world import PRODUCT, apis, assert_lines, named, node

GKE_LABEL = "cloud.google.com/gke-accelerator"
GKE_NODES = [node("cpu"), merge(node("a", gpus=8), {"metadata": {"labels": {GKE_LABEL: "nvidia-h100-80gb"}}})]
KARPENTER = {"/apis": apis("nrl.dev/v1alpha1", "ray.io/v1", "karpenter.sh/v1")}


def trainer(gpu_type):
    return {"trainer": {"gpus": 8, "gpuType": gpu_type}}


def test_without_a_type_it_suggests_the_clouds_label(doctor, world):
    world.change(objects={"nodes": GKE_NODES, "pods": []})
    lines = doctor(cluster=trainer("nvidia-h100-80gb"))
    assert_lines(lines["warning"], f"gpuTypeLabel to a label of the cloud's, such as {GKE_LABEL}")
    assert_lines(
        lines["problem"], f"no node has the label {PRODUCT}, so remove it, or change the profile's gpuTypeLabel"
    )


def test_it_goes_by_the_profiles_label(doctor, world):
    profiles = [profile("default", gpuTypeLabel=GKE_LABEL)]
    world.change(objects={"nodes": GKE_NODES, "pods": [], "rlprofiles.nrl.dev": profiles})
    lines = doctor(cluster=trainer("nvidia-h100-80gb"))
    assert lines["problem"] == []
    assert any(line.startswith("gpus: nvidia-h100-80gb: 8 GPUs") for line in lines["ok"])
    assert_lines(
        doctor(cluster=trainer("nvidia-h100"))["problem"], "gpuType: no node has GPUs of the type nvidia-h100; did you"
    )


@pytest.mark.parametrize(
    ("template", "problems"),
    [
        ({"spec": {"requirements": [{"key": "kubernetes.io/arch"}]}}, ["no NodePool declares the label"]),
        ({"spec": {"requirements": [{"key": PRODUCT}]}}, []),
        ({"metadata": {"labels": {PRODUCT: "NVIDIA-B200"}}, "spec": {}}, []),
    ],
)
def test_karpenter_must_know_the_label_to_scale_from_zero(doctor, world, template, problems):
    world.change(objects={"nodepools.karpenter.sh": [named("gpus", spec={"template": template})]}, raw=KARPENTER)
    assert_lines(doctor(cluster=trainer("NVIDIA-B200"))["problem"], *problems)


def test_cluster_autoscaler_must_know_the_label_to_scale_from_zero(doctor, world):
    world.change(objects={"configmaps": [named("cluster-autoscaler-status")]})
    assert_lines(
        doctor(cluster=trainer("NVIDIA-B200"))["warning"], "scales from zero only if", "unless the autoscaler adds"
    )
