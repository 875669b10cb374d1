"""Decides whether pods fit nodes. It is pure, and exact for what it models, which excludes affinity between pods."""

from collections import Counter
from collections.abc import Iterator, Sequence

from kubectl_nrl.doctor.finding import suggest_name
from kubectl_nrl.doctor.pod_models import Node, PodSet, PodSpec
from nrl_api.schema import quantity
from nrl_api.spec.pods import GPU_TYPE_LABEL
from nrl_operator.manifests.containers import GPU

_FIELD_BY_RESOURCE = {GPU: "gpus", "cpu": "cpu", "memory": "memory"}
_PodCounts = tuple[int, ...]  # One count for each pod set.


def fits(pod: PodSpec, node: Node) -> bool:
    """Whether the scheduler could put the pod on the node."""
    return (
        pod.node_name in (None, node.name)
        and pod.node_selector.items() <= node.labels.items()
        and pod.has_affinity_for(node)
        and not pod.untolerated_taints(node)
        and pod.requests <= node.allocatable
    )


def capacity(pod: PodSpec, allocatable: Counter[str]) -> int:
    """Returns how many copies of the pod the resources hold."""
    return min(allocatable[resource] // amount for resource, amount in pod.requests.items())


class _Candidates:
    """The nodes that meet the constraints applied so far."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        self._total = len(nodes)

    def narrow(self, matching_nodes: list[Node]) -> bool:
        """Keeps only these nodes. If there are none, it keeps them all and returns False."""
        if matching_nodes:
            self.nodes = matching_nodes
        return bool(matching_nodes)

    @property
    def no_node(self) -> str:
        """The words for none of the candidates, in a message."""
        return "no node" if len(self.nodes) == self._total else "no node that suits it otherwise"


def unschedulable_reasons(
    pod_set: PodSet, nodes: Sequence[Node], gpu_type_labels: Sequence[str] = (GPU_TYPE_LABEL,)
) -> Iterator[tuple[str, str]]:
    """Yields each reason why a pod fits no node, with its fix.

    A constraint that leaves no node is reported and then ignored, so that the next one is reported too.
    """
    if not nodes:
        yield "the cluster has no nodes", "add some"
        return
    pod = pod_set.pod
    field = pod_set.section
    candidates = _Candidates(nodes)

    if not candidates.narrow([node for node in candidates.nodes if pod.node_name in (None, node.name)]):
        yield f"{field}.podTemplate: there is no node {pod.node_name}", "remove nodeName"

    for key, value in pod.node_selector.items():
        if not candidates.narrow([node for node in candidates.nodes if node.labels.get(key) == value]):
            is_gpu_type = key in gpu_type_labels and pod.requests[GPU] > 0
            yield _explain_label(candidates, field, key, value, is_gpu_type=is_gpu_type)

    if not candidates.narrow([node for node in candidates.nodes if pod.has_affinity_for(node)]):
        yield f"{field}.podTemplate: {candidates.no_node} meets the required node affinity", "loosen it"

    gpus_first = sorted(pod.requests, key=lambda resource: resource != GPU)
    for resource in gpus_first:
        amount = pod.requests[resource]
        if not candidates.narrow([node for node in candidates.nodes if node.allocatable[resource] >= amount]):
            yield _explain_resource(candidates, field, resource, amount)

    if not candidates.narrow([node for node in candidates.nodes if not pod.untolerated_taints(node)]):
        fewest_taints = min(map(pod.untolerated_taints, candidates.nodes), key=len)
        fix = f"tolerate {', '.join(map(str, fewest_taints))}"
        yield f"{field}.tolerations: every node that suits it has a taint", fix


def _explain_label(candidates: _Candidates, field: str, key: str, value: str, *, is_gpu_type: bool) -> tuple[str, str]:
    values = [node.labels[key] for node in candidates.nodes if key in node.labels]
    if values:
        fix = suggest_name(value, values, "remove it")
    elif is_gpu_type:
        fix = f"no node has the label {key}, so remove it, or change the profile's gpuTypeLabel"
    else:
        fix = suggest_name(key, [label for node in candidates.nodes for label in node.labels], "remove it")
    if is_gpu_type:
        return f"{field}.gpuType: {candidates.no_node} has GPUs of the type {value}", fix
    return f"{field}.nodeSelector: {candidates.no_node} has the label {key}={value}", fix


def _explain_resource(candidates: _Candidates, field: str, resource: str, amount: int) -> tuple[str, str]:
    largest = max(node.allocatable[resource] for node in candidates.nodes)
    if largest:
        fix = f"the most is {quantity.show(resource, largest)}, so ask for less"
    else:
        fix = "ask for none, or install its device plugin"
    path = f"{field}.{_FIELD_BY_RESOURCE.get(resource, 'podTemplate')}"
    return f"{path}: a pod needs {quantity.show(resource, amount)} {resource}, which {candidates.no_node} has", fix


def fit_together(pod_sets: Sequence[PodSet], nodes: Sequence[Node]) -> bool:
    """Whether all the pods can be placed on the nodes at once.

    This is dynamic programming over the nodes. A state says how many pods of each smaller set are placed, and its
    value is the most pods of the largest set that fit beside them.
    """
    *smaller_sets, largest_set = sorted(pod_sets, key=lambda pod_set: pod_set.replicas)
    goal = tuple(pod_set.replicas for pod_set in smaller_sets)
    states: dict[_PodCounts, int] = {(0,) * len(goal): 0}
    # Nodes that allow the same packings are interchangeable.
    node_counts = Counter(tuple(_packings([*smaller_sets, largest_set], node, node.allocatable)) for node in nodes)
    for packings, node_count in node_counts.items():
        for _ in range(node_count):
            previous_states = states
            states = _add_node(previous_states, packings, goal)
            if states.get(goal, 0) >= largest_set.replicas:
                return True
            if states == previous_states:  # So more nodes of this kind add nothing either.
                break
    return False


def _add_node(states: dict[_PodCounts, int], packings: Sequence[_PodCounts], goal: _PodCounts) -> dict[_PodCounts, int]:
    """Returns the states that one more node makes reachable. Counts above the goal are cut down to it."""
    next_states: dict[_PodCounts, int] = {}
    for placed_counts, largest_placed in states.items():
        for *added_counts, largest_added in packings:
            counts = zip(placed_counts, added_counts, goal, strict=True)
            state = tuple(min(placed + added, needed) for placed, added, needed in counts)
            next_states[state] = max(next_states.get(state, 0), largest_placed + largest_added)
    return next_states


def _packings(pod_sets: Sequence[PodSet], node: Node, free: Counter[str]) -> Iterator[_PodCounts]:
    """Yields the numbers of each set's pods that a node can hold at once, with as many as fit of the last set."""
    first, *rest = pod_sets
    max_count = min(first.replicas, capacity(first.pod, free)) if fits(first.pod, node) else 0
    if not rest:
        yield (max_count,)
        return
    for count in range(max_count + 1):
        for rest_counts in _packings(rest, node, free):
            yield (count, *rest_counts)
        free = free - first.pod.requests
