"""What the operator knows of a node: whether it is a spot node, is about to go, or is unreachable."""

from dataclasses import dataclass
from datetime import datetime

from nrl_api.schema.base import Json

_SPOT_LABELS = {
    "karpenter.sh/capacity-type": "spot",
    "eks.amazonaws.com/capacityType": "SPOT",
    "cloud.google.com/gke-spot": "true",
    "cloud.google.com/gke-preemptible": "true",
    "kubernetes.azure.com/scalesetpriority": "spot",
}
# Each means that the node goes within minutes. A cordon or a rebalance recommendation does not.
_NOTICE_TAINTS = {
    "karpenter.sh/disrupted",
    "aws-node-termination-handler/spot-itn",
    "aws-node-termination-handler/asg-lifecycle-termination",
    "cloud.google.com/impending-node-termination",
    "remediator.kubernetes.azure.com/unschedulable",
    "ToBeDeletedByClusterAutoscaler",
    "node.cloudprovider.kubernetes.io/shutdown",
}
_AKS_PREEMPTION = "PreemptionScheduled"
_KUBELET_SHUTDOWN = "node is shutting down"


@dataclass(frozen=True)
class NodeState:
    """The facts of a node that decisions rest on."""

    spot: bool = False
    notice: str | None = None  # Why it is about to go, in words that follow its name.
    noticed_at: datetime | None = None
    removed_at: datetime | None = None
    is_unreachable: bool = False  # Whether its kubelet has stopped reporting.

    def after(self, node: Json, now: datetime, *, removed: bool = False) -> "NodeState":
        """Returns the state once a watch has shown `node`."""
        labels = node["metadata"].get("labels", {})
        conditions = node.get("status", {}).get("conditions", ())
        notice = "was removed from the cluster" if removed else _notice(node)
        return NodeState(
            spot=any(labels.get(key) == value for key, value in _SPOT_LABELS.items()),
            notice=notice,
            noticed_at=(self.noticed_at or now) if notice else None,
            removed_at=now if removed else None,
            is_unreachable=any(
                condition["type"] == "Ready" and condition["status"] == "Unknown" for condition in conditions
            ),
        )


def _notice(node: Json) -> str | None:
    """Returns why the node is about to go, by the taints and conditions that each cloud uses."""
    for taint in node.get("spec", {}).get("taints", ()):
        if taint["key"] in _NOTICE_TAINTS:
            return f"has the taint {taint['key']}"
    if "deletionTimestamp" in node["metadata"]:
        return "is being deleted"
    for condition in node.get("status", {}).get("conditions", ()):
        if condition["type"] == _AKS_PREEMPTION and condition["status"] == "True":
            return f"has the condition {_AKS_PREEMPTION}"
        if condition["type"] == "Ready" and _KUBELET_SHUTDOWN in condition.get("message", ""):
            return "is shutting down"
    return None
