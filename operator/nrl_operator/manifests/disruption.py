"""What a pod template says about nodes that are drained, lost or broken."""

from collections.abc import Sequence

from nrl_api.schema.base import Json
from nrl_operator.manifests.merge import merge

KEEP_NODE = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}
# And not `not-ready`, which a spot node also is while it shuts down and its pods save.
_DEAD_NODE = "node.kubernetes.io/unreachable"
# Instead of Kubernetes' 300. After an outage of the API server, a healthy node can take 15 s to be rid of the taint.
_DEAD_NODE_SECONDS = 20
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def with_dead_node_toleration(template: Json) -> Json:
    """The first toleration that matches counts, so ours goes before a blanket one. One that names the taint stays."""
    given = template["spec"].get("tolerations", [])
    if not isinstance(given, list):
        return template  # For the API server to refuse.
    ours = {"key": _DEAD_NODE, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": _DEAD_NODE_SECONDS}
    for each in given:
        if isinstance(each, dict) and each.get("key") == _DEAD_NODE and each.get("effect") in (None, "", "NoExecute"):
            return template
    return merge(template, {"spec": {"tolerations": [ours, *given]}})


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
