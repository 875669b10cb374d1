"""What a pod template says about nodes that are drained, lost or broken."""

import math
from collections.abc import Sequence

from nrl_api.schema.base import Json
from nrl_operator.manifests.containers import REQUIRED_AFFINITY
from nrl_operator.manifests.merge import merge

DO_NOT_DISRUPT = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}
# And not `not-ready`, which a spot node also is while it shuts down and its pods save.
_DEAD_NODE = "node.kubernetes.io/unreachable"
# Instead of Kubernetes' 300. After an outage of the API server, a healthy node can take 15 s to be rid of the taint.
_DEAD_NODE_SECONDS = 20


def with_dead_node_toleration(template: Json) -> Json:
    """Makes the pod leave an unreachable node soon, unless one of its tolerations names that taint."""
    tolerations = template["spec"].get("tolerations", [])
    if not isinstance(tolerations, list):
        return template  # For the API server to refuse.
    if any(_names_dead_node_taint(toleration) for toleration in tolerations):
        return template
    ours = {"key": _DEAD_NODE, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": _DEAD_NODE_SECONDS}
    # The first toleration that matches counts, so ours goes before a blanket one.
    return merge(template, {"spec": {"tolerations": [ours, *tolerations]}})


def waits_for_dead_node(tolerations: Sequence[Json]) -> bool:
    """Whether a pod with these tolerations stays on an unreachable node for longer than nrl's own would let it."""
    toleration = next(filter(_names_dead_node_taint, tolerations), None)
    return toleration is not None and toleration.get("tolerationSeconds", math.inf) > _DEAD_NODE_SECONDS


def _names_dead_node_taint(toleration: object) -> bool:
    if not isinstance(toleration, dict):
        return False
    return toleration.get("key") == _DEAD_NODE and toleration.get("effect") in (None, "", "NoExecute")


def avoiding_nodes(template: Json, nodes: Sequence[str]) -> Json:
    """Keeps the pod off those nodes. A node need match only one affinity term, so each term gets the ban."""
    if not nodes:
        return template
    bans = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]
    required = template["spec"].get("affinity", {}).get("nodeAffinity", {}).get(REQUIRED_AFFINITY, {})
    terms = [
        term | {"matchFields": [*term.get("matchFields", ()), *bans]}
        for term in required.get("nodeSelectorTerms") or [{}]
    ]
    affinity = {"nodeAffinity": {REQUIRED_AFFINITY: {"nodeSelectorTerms": terms}}}
    return merge(template, {"spec": {"affinity": affinity}})
