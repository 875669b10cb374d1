"""Checks the node label that `gpuType` goes by, which an autoscaler must know before a node exists."""

from collections.abc import Iterator

from kubectl_nrl.cluster.kubectl import Object
from kubectl_nrl.doctor.cluster_view import ClusterView
from kubectl_nrl.doctor.finding import Check, Finding, Verdict
from kubectl_nrl.doctor.pod_models import Node, PodSet
from nrl_api.spec.pods import GPU_TYPE_LABEL


def type_of(node: Node, cluster: ClusterView) -> str:
    """Returns the `gpuType` that selects a node, or an empty string."""
    return next((node.labels[label] for label in cluster.gpu_type_labels if label in node.labels), "")


def label_advice(cluster: ClusterView) -> str:
    """Suggests a label that the cloud itself gives to nodes."""
    on_gke = any(label.startswith("cloud.google.com/gke-") for node in cluster.nodes or () for label in node.labels)
    label = "cloud.google.com/gke-accelerator" if on_gke else "node.kubernetes.io/instance-type"
    return f"set the profile's gpuTypeLabel to a label of the cloud's, such as {label}"


def scaling_from_zero(cluster: ClusterView, group: PodSet) -> Iterator[Finding]:
    """GPU Feature Discovery labels a node after it has booted, which is too late for an autoscaler."""
    gpu_type = group.pod.node_selector.get(GPU_TYPE_LABEL)
    if not gpu_type or not cluster.grows:
        return
    field = f"spec.cluster.{group.role}.gpuType"
    has_node = any(node.labels.get(GPU_TYPE_LABEL) == gpu_type for node in cluster.nodes or ())
    pools = cluster.items("nodepools.karpenter.sh") if cluster.serves("karpenter.sh") else None
    if pools:
        if not any(map(_declares_label, pools)):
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


def _declares_label(pool: Object) -> bool:
    template = pool["spec"]["template"]
    required = [requirement["key"] for requirement in template["spec"].get("requirements", ())]
    return GPU_TYPE_LABEL in [*required, *template.get("metadata", {}).get("labels", {})]
