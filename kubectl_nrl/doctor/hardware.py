"""Checks the GPUs on offer, and whether a run fits the nodes."""

from collections.abc import Iterator, Sequence

from kubectl_nrl.doctor import gpu_types, placement
from kubectl_nrl.doctor.cluster_view import ClusterView
from kubectl_nrl.doctor.finding import Check, Finding, Verdict, counted
from kubectl_nrl.doctor.pod_models import Node, PodSet
from nrl_api.schema import quantity
from nrl_operator.manifests.containers import GPU


def gpus(cluster: ClusterView) -> Iterator[Finding]:
    if cluster.nodes is None:
        yield Check.GPUS.unknown("which types there are: you may not list nodes")
        return
    types: dict[str, list[Node]] = {}
    for node in cluster.nodes:
        if node.allocatable[GPU]:
            types.setdefault(gpu_types.type_of(node, cluster), []).append(node)
    if not types:
        yield Check.GPUS.warning(f"no node offers {GPU}", "for GPU runs, add nodes with NVIDIA's device plugin")
    for product, nodes in sorted(types.items()):
        counts = [node.allocatable[GPU] // quantity.ONE for node in nodes]
        offer = f"{counted(sum(counts), 'GPU')} on {counted(len(nodes), 'node')}, up to {max(counts)} in one"
        if cluster.free_nodes is not None:
            left = (node for node in cluster.free_nodes if gpu_types.type_of(node, cluster) == product)
            offer += f", {sum(node.allocatable[GPU] for node in left) // quantity.ONE} free"
        if product:
            yield Check.GPUS.ok(f"{product}: {offer}")
        else:
            fix = f"for gpuType, install GPU Feature Discovery, or {gpu_types.label_advice(cluster)}"
            yield Check.GPUS.warning(f"of no stated type: {offer}", fix)
    if types and cluster.free_nodes is None:
        yield Check.GPUS.unknown("how many are free: you may not list all pods")


def fit(cluster: ClusterView, groups: Sequence[PodSet]) -> Iterator[Finding]:
    if (nodes := cluster.nodes) is None:
        yield Check.FIT.unknown("whether the pods fit a node: you may not list nodes")
        return

    def misfit(message: str, fix: str) -> Finding:
        if cluster.grows:
            return Check.FIT.finding(Verdict.WARNING, f"{message}, unless the autoscaler adds nodes", fix)
        return Check.FIT.problem(message, fix)

    placed = []
    for group in groups:
        homes = [node for node in nodes if placement.fits(group.pod, node)]
        room = sum(placement.room(group.pod, node.allocatable) for node in homes)
        yield from gpu_types.scaling_from_zero(cluster, group)
        if not homes:
            yield from (misfit(*obstacle) for obstacle in placement.obstacles(group, nodes, cluster.gpu_type_labels))
        elif room < group.replicas:
            message = f"spec.cluster.{group.role}.replicas: the nodes hold {room} such pods, not {group.replicas}"
            yield misfit(message, "ask for fewer or smaller ones")
        else:
            placed.append(group)
            yield Check.FIT.ok(f"a {group.role} pod ({_size(group)}) fits {counted(len(homes), 'node')}")
    if len(placed) < len(groups):
        return
    pods = f"the {sum(group.replicas for group in groups)} pods"
    if not placement.fit_together(groups, nodes):
        yield misfit(f"{pods} do not fit together, even on empty nodes", "ask for fewer or smaller ones")
    elif cluster.free_nodes is None:
        yield Check.FIT.unknown(f"{pods} fit empty nodes, but whether there is room now: you may not list all pods")
    elif placement.fit_together(groups, cluster.free_nodes):
        yield Check.FIT.ok(f"{pods} fit together now")
    else:
        message = f"{pods} fit together, but too many nodes are busy, cordoned or not ready"
        yield Check.FIT.warning(message, "the run will wait, for up to spec.deadlines.startSeconds")


def _size(group: PodSet) -> str:
    return ", ".join(f"{quantity.show(name, n)} {name}" for name, n in group.pod.needs.items() if name != "pods")
