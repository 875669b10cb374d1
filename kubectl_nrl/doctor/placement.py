"""Whether pods fit nodes. Pure, and exact for what it models: it knows nothing of affinity between pods."""

from collections import Counter
from collections.abc import Iterator, Sequence

from kubectl_nrl.doctor.finding import nearest
from kubectl_nrl.doctor.pod_models import Node, PodSet, PodSpec
from nrl_api.schema import quantity
from nrl_api.spec.pods import GPU_TYPE_LABEL
from nrl_operator.manifests.containers import GPU

_FIELDS = {GPU: "gpus", "cpu": "cpu", "memory": "memory"}
Counts = tuple[int, ...]


def fits(pod: PodSpec, node: Node) -> bool:
    chosen = pod.node_name in (None, node.name) and pod.node_selector.items() <= node.labels.items()
    return chosen and pod.has_affinity_for(node) and not pod.repelled_by(node) and pod.needs <= node.allocatable


def obstacles(
    group: PodSet, nodes: Sequence[Node], gpu_type_labels: Sequence[str] = (GPU_TYPE_LABEL,)
) -> Iterator[tuple[str, str]]:
    """Why a pod fits no node, with the fixes. A demand that leaves no node is set aside, so that the next shows too."""
    pod = group.pod
    field = f"spec.cluster.{group.role}"
    everything = len(nodes)

    def narrow(kept: list[Node]) -> bool:
        nonlocal nodes
        nodes = kept or nodes
        return bool(kept)

    def none() -> str:
        return "no node" if len(nodes) == everything else "no node that suits it otherwise"

    if not nodes:
        yield "the cluster has no nodes", "add some"
        return
    if not narrow([node for node in nodes if pod.node_name in (None, node.name)]):
        yield f"{field}.podTemplate: there is no node {pod.node_name}", "remove nodeName"
    for key, value in pod.node_selector.items():
        if not narrow([node for node in nodes if node.labels.get(key) == value]):
            values = [node.labels[key] for node in nodes if key in node.labels]
            keys = (label for node in nodes for label in node.labels)
            if key in gpu_type_labels and pod.needs[GPU]:
                unlabelled = f"no node has the label {key}, so remove it, or change the profile's gpuTypeLabel"
                fix = nearest(value, values, "remove it" if values else unlabelled)
                yield f"{field}.gpuType: {none()} has GPUs of the type {value}", fix
            else:
                fix = nearest(value, values, "remove it") if values else nearest(key, keys, "remove it")
                yield f"{field}.nodeSelector: {none()} has the label {key}={value}", fix
    if not narrow([node for node in nodes if pod.has_affinity_for(node)]):
        yield f"{field}.podTemplate: {none()} meets the required node affinity", "loosen it"
    for resource in sorted(pod.needs, key=lambda name: name != GPU):
        if not narrow([node for node in nodes if node.allocatable[resource] >= pod.needs[resource]]):
            most = max(node.allocatable[resource] for node in nodes)
            wanted, largest = (quantity.show(resource, amount) for amount in (pod.needs[resource], most))
            fix = f"the most is {largest}, so ask for less" if most else "ask for none, or install its device plugin"
            where = f"{field}.{_FIELDS.get(resource, 'podTemplate')}"
            yield f"{where}: a pod needs {wanted} {resource}, which {none()} has", fix
    if not narrow([node for node in nodes if not pod.repelled_by(node)]):
        fewest = min(map(pod.repelled_by, nodes), key=len)
        taints = ", ".join(map(str, fewest))
        yield f"{field}.tolerations: every node that suits it has a taint", f"tolerate {taints}"


def room(pod: PodSpec, space: Counter[str]) -> int:
    return min(space[resource] // amount for resource, amount in pod.needs.items())


def fit_together(groups: Sequence[PodSet], nodes: Sequence[Node]) -> bool:
    """Goes from node to node, and keeps for all counts of the other groups' pods the most of the largest group's."""
    *others, largest = sorted(groups, key=lambda group: group.replicas)
    goal = tuple(group.replicas for group in others)
    best = {(0,) * len(others): 0}
    kinds = Counter(tuple(_fillings([*others, largest], node, node.allocatable)) for node in nodes)
    for fillings, alike in kinds.items():
        for _ in range(alike):
            before = best
            best = {}
            for placed, count in before.items():
                for filling in fillings:
                    total = tuple(map(min, map(int.__add__, placed, filling), goal))
                    best[total] = max(best.get(total, 0), count + filling[-1])
            if best.get(goal, 0) >= largest.replicas:
                return True
            if best == before:  # So more nodes of this kind add nothing either.
                break
    return False


def _fillings(groups: Sequence[PodSet], node: Node, space: Counter[str]) -> Iterator[Counts]:
    """The numbers of each group's pods that a node can hold at once, with as many as fit of the last."""
    first, *rest = groups
    most = min(first.replicas, room(first.pod, space)) if fits(first.pod, node) else 0
    if not rest:
        yield (most,)
        return
    for count in range(most + 1):
        yield from ((count, *others) for others in _fillings(rest, node, space))
        space = space - first.pod.needs
