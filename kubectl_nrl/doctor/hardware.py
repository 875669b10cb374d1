"""Checks which GPUs the cluster has, and whether a run's pods fit its nodes."""

from collections.abc import Iterator, Sequence

from kubectl_nrl.doctor import gpu_types, placement
from kubectl_nrl.doctor.cluster_view import ClusterView
from kubectl_nrl.doctor.finding import Check, Finding, pluralize
from kubectl_nrl.doctor.pod_models import Node, PodSet, PodSpec
from nrl_api.names import SANDBOX_ROLE
from nrl_api.schema import quantity
from nrl_operator.manifests.containers import GPU


def check_gpus(cluster: ClusterView) -> Iterator[Finding]:
    """Reports each type of GPU, with how many there are and how many are free."""
    if cluster.nodes is None:
        yield Check.GPUS.unknown("which types there are: you may not list nodes")
        return
    nodes_by_type: dict[str, list[Node]] = {}
    for node in cluster.nodes:
        if node.allocatable[GPU]:
            nodes_by_type.setdefault(gpu_types.gpu_type_of(node, cluster), []).append(node)
    if not nodes_by_type:
        yield Check.GPUS.warning(f"no node offers {GPU}", "for GPU runs, add nodes with NVIDIA's device plugin")
        return

    for gpu_type, nodes in sorted(nodes_by_type.items()):
        counts = [node.allocatable[GPU] // quantity.ONE for node in nodes]
        summary = f"{pluralize(sum(counts), 'GPU')} on {pluralize(len(nodes), 'node')}, up to {max(counts)} in one"
        if cluster.free_nodes is not None:
            free_nodes = [node for node in cluster.free_nodes if gpu_types.gpu_type_of(node, cluster) == gpu_type]
            free_gpus = sum(node.allocatable[GPU] for node in free_nodes) // quantity.ONE
            summary += f", {free_gpus} free"
        if gpu_type:
            yield Check.GPUS.ok(f"{gpu_type}: {summary}")
        else:
            fix = f"for gpuType, install GPU Feature Discovery, or {gpu_types.label_advice(cluster)}"
            yield Check.GPUS.warning(f"of no stated type: {summary}", fix)
    if cluster.free_nodes is None:
        yield Check.GPUS.unknown("how many are free: you may not list all pods")


def check_fit(cluster: ClusterView, pod_sets: Sequence[PodSet]) -> Iterator[Finding]:
    """Checks that each role's pods fit the nodes, and if they do, that all of them fit at once."""
    nodes = cluster.nodes
    if nodes is None:
        yield Check.FIT.unknown("whether the pods fit a node: you may not list nodes")
        return
    every_role_fits = True
    for pod_set in pod_sets:
        yield from gpu_types.check_scaling_from_zero(cluster, pod_set)
        suitable_nodes = [node for node in nodes if placement.fits(pod_set.pod, node)]
        capacity = sum(placement.capacity(pod_set.pod, node.allocatable) for node in suitable_nodes)
        if not suitable_nodes:
            every_role_fits = False
            for message, fix in placement.unschedulable_reasons(pod_set, nodes, cluster.gpu_type_labels):
                yield _does_not_fit(cluster, message, fix)
        elif capacity < pod_set.replicas:
            every_role_fits = False
            field = "spec.sandbox.size" if pod_set.role == SANDBOX_ROLE else f"{pod_set.section}.replicas"
            message = f"{field}: the nodes hold {capacity} such pods, not {pod_set.replicas}"
            yield _does_not_fit(cluster, message, "ask for fewer or smaller ones")
        else:
            requests = _format_requests(pod_set.pod)
            yield Check.FIT.ok(f"a {pod_set.role} pod ({requests}) fits {pluralize(len(suitable_nodes), 'node')}")
    if every_role_fits:
        yield _check_fit_together(cluster, pod_sets, nodes)


def _check_fit_together(cluster: ClusterView, pod_sets: Sequence[PodSet], nodes: Sequence[Node]) -> Finding:
    pods = f"the {sum(pod_set.replicas for pod_set in pod_sets)} pods"
    if not placement.fit_together(pod_sets, nodes):
        message = f"{pods} do not fit together, even on empty nodes"
        return _does_not_fit(cluster, message, "ask for fewer or smaller ones")
    if cluster.free_nodes is None:
        return Check.FIT.unknown(f"{pods} fit empty nodes, but whether there is room now: you may not list all pods")
    if placement.fit_together(pod_sets, cluster.free_nodes):
        return Check.FIT.ok(f"{pods} fit together now")
    message = f"{pods} fit together, but too many nodes are busy, cordoned or not ready"
    return Check.FIT.warning(message, "the run will wait, for up to spec.deadlines.startSeconds")


def _does_not_fit(cluster: ClusterView, message: str, fix: str) -> Finding:
    """Returns a problem, or only a warning if an autoscaler may add a node that fits."""
    if cluster.has_autoscaler:
        return Check.FIT.warning(f"{message}, unless the autoscaler adds nodes", fix)
    return Check.FIT.problem(message, fix)


def _format_requests(pod: PodSpec) -> str:
    requests = {resource: amount for resource, amount in pod.requests.items() if resource != "pods"}
    return ", ".join(f"{quantity.show(resource, amount)} {resource}" for resource, amount in requests.items())
