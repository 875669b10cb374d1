"""Checks the node label that `gpuType` selects by, which an autoscaler must know before a node exists."""

from collections.abc import Iterator

from kubectl_nrl.cluster.kubectl import Object
from kubectl_nrl.doctor.cluster_view import ClusterView
from kubectl_nrl.doctor.finding import Check, Finding, Verdict
from kubectl_nrl.doctor.pod_models import Node, PodSet
from nrl_api.spec.pods import GPU_TYPE_LABEL


def gpu_type_of(node: Node, cluster: ClusterView) -> str:
    """Returns the `gpuType` that selects a node, or an empty string."""
    return next((node.labels[label] for label in cluster.gpu_type_labels if label in node.labels), "")


def label_advice(cluster: ClusterView) -> str:
    """Suggests a label that the cloud itself gives to nodes."""
    on_gke = any(label.startswith("cloud.google.com/gke-") for node in cluster.nodes or () for label in node.labels)
    label = "cloud.google.com/gke-accelerator" if on_gke else "node.kubernetes.io/instance-type"
    return f"set the profile's gpuTypeLabel to a label of the cloud's, such as {label}"


def check_scaling_from_zero(cluster: ClusterView, pod_set: PodSet) -> Iterator[Finding]:
    """Checks that an autoscaler can add the first node of the pods' GPU type.

    GPU Feature Discovery labels a node after it has booted, which is too late for an autoscaler.
    """
    gpu_type = pod_set.pod.node_selector.get(GPU_TYPE_LABEL)
    if not gpu_type or not cluster.has_autoscaler:
        return
    field = f"spec.cluster.{pod_set.role}.gpuType"
    has_node = any(node.labels.get(GPU_TYPE_LABEL) == gpu_type for node in cluster.nodes or ())
    node_pools = cluster.items("nodepools.karpenter.sh") if cluster.has_api_group("karpenter.sh") else None
    if node_pools:
        if not any(map(_declares_label, node_pools)):
            yield Check.FIT.finding(
                Verdict.WARNING if has_node else Verdict.PROBLEM,
                f"{field}: Karpenter adds no node for it, since no NodePool declares the label {GPU_TYPE_LABEL}",
                f"declare it there, or {label_advice(cluster)}",
            )
    elif not has_node:
        yield Check.FIT.warning(
            f"{field}: an autoscaler scales from zero only if the node group declares the label {GPU_TYPE_LABEL}",
            f"declare it there, or {label_advice(cluster)}",
        )


def _declares_label(node_pool: Object) -> bool:
    template = node_pool["spec"]["template"]
    required_labels = [requirement["key"] for requirement in template["spec"].get("requirements", ())]
    return GPU_TYPE_LABEL in [*required_labels, *template.get("metadata", {}).get("labels", {})]
