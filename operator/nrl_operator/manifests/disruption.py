"""What a pod template says about nodes that are drained, lost or broken."""

from collections.abc import Sequence

from nrl_api.base import Json
from nrl_operator.manifests.merge import merge

KEEP_NODE = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}
_DEAD_NODE_TAINTS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
_DEAD_NODE_SECONDS = 10  # Instead of Kubernetes' 300.
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def leaving_dead_nodes(template: Json) -> Json:
    """The first toleration that matches counts, so ours go before a blanket one. One that names the taint stays."""
    given = template["spec"].get("tolerations", [])
    if not isinstance(given, list):
        return template  # For the API server to refuse.
    named = {each.get("key") for each in given if isinstance(each, dict)}
    ours = [
        {"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": _DEAD_NODE_SECONDS}
        for key in _DEAD_NODE_TAINTS
        if key not in named
    ]
    return merge(template, {"spec": {"tolerations": [*ours, *given]}})


def avoiding(template: Json, nodes: Sequence[str]) -> Json:
    """A node need match only one term, so each gets the ban."""
    if not nodes:
        return template
    bans = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]
    required = template["spec"].get("affinity", {}).get("nodeAffinity", {}).get(_REQUIRED, {})
    terms = [
        term | {"matchFields": [*term.get("matchFields", ()), *bans]}
        for term in required.get("nodeSelectorTerms") or [{}]
    ]
    return merge(template, {"spec": {"affinity": {"nodeAffinity": {_REQUIRED: {"nodeSelectorTerms": terms}}}}})
