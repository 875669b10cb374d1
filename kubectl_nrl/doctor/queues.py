"""Checks that something will honour a run's queue, priority, resource claims and topology."""

from collections.abc import Iterator

from kubectl_nrl.doctor.cluster_view import ClusterView
from kubectl_nrl.doctor.finding import Check, Finding, Verdict, suggest_name
from nrl_api.rlprofile import Scheduler
from nrl_api.spec.root import Spec
from nrl_operator.manifests.scheduling import pod_priority

KUEUE_API_GROUP = "kueue.x-k8s.io"
_KUEUE_MAX_GROUPS = 17
_OLD_KUEUE_MAX_GROUPS = 7  # This holds up to Kueue 0.17. Kueue 0.18 takes nine.


def check_queue(cluster: ClusterView, spec: Spec, scheduler: Scheduler | None) -> Iterator[Finding]:
    """Checks that Kueue has the run's queue and priority class, and takes its number of worker groups."""
    if not spec.queue:
        return
    if scheduler not in (None, "kueue"):
        yield Check.QUEUE.unknown(f"whether {scheduler} has a queue {spec.queue}")
        return
    if not cluster.has_api_group(KUEUE_API_GROUP):
        message = f"Kueue is not installed, so the queue {spec.queue} counts only if KubeRay has a batch scheduler"
        yield Check.QUEUE.warning(message, "name that as the profile's scheduler")
        return

    yield _check_exists(cluster, Check.QUEUE, "spec.queue", "LocalQueue", f"localqueues.{KUEUE_API_GROUP}", spec.queue)
    if spec.priority and not pod_priority(spec, scheduler):
        resource = f"workloadpriorityclasses.{KUEUE_API_GROUP}"
        yield _check_exists(cluster, Check.QUEUE, "spec.priority", "WorkloadPriorityClass", resource, spec.priority)

    group_count = len(spec.workers) + bool(spec.sandbox_pool) + spec.cluster.segments - 1
    if group_count > _KUEUE_MAX_GROUPS:
        message = f"Kueue takes {_KUEUE_MAX_GROUPS} groups of workers, and roles and segments make {group_count}"
        yield Check.QUEUE.problem(message, "raise spec.cluster.topology.segment")
    elif group_count > _OLD_KUEUE_MAX_GROUPS:
        message = f"roles and segments make {group_count} groups of workers, which Kueue before 0.19 may refuse"
        yield Check.QUEUE.warning(message, "raise spec.cluster.topology.segment, or upgrade Kueue")


def check_devices(cluster: ClusterView, spec: Spec) -> Iterator[Finding]:
    """Checks that the cluster has the DRA resources and the topology label that the run asks for."""
    if spec.cluster.compute_domain and not cluster.has_api_group("resource.nvidia.com"):
        yield Check.DEVICES.problem("the cluster has no ComputeDomain resource", "install NVIDIA's DRA driver")
    for role, workers in spec.workers.items():
        for name in workers.resource_claims or ():
            field = f"spec.cluster.{role}.resourceClaims"
            resource = "resourceclaimtemplates.resource.k8s.io"
            yield _check_exists(cluster, Check.DEVICES, field, "ResourceClaimTemplate", resource, name)
    topology = spec.cluster.topology
    if topology and topology.key and cluster.nodes is not None:
        labels = {label for node in cluster.nodes for label in node.labels}
        if topology.key not in labels:
            yield Check.DEVICES.finding(
                Verdict.WARNING if cluster.has_autoscaler else Verdict.PROBLEM,
                f"no node has the label {topology.key}",
                suggest_name(topology.key, labels, "label them"),
            )


def _check_exists(cluster: ClusterView, check: Check, field: str, kind: str, resource: str, name: str) -> Finding:
    objects = cluster.items_by_name(resource)
    if objects is None:
        return check.unknown(f"{field}: whether there is a {kind} {name}: you may not list them")
    if name in objects:
        return check.ok(f"{field}: the {kind} {name} is there")
    return check.problem(f"{field}: there is no {kind} {name}", suggest_name(name, objects, "ask for it"))
