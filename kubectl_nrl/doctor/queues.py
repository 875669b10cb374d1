"""Checks that something will honour a run's queue, priority and claims."""

from collections.abc import Iterator

from kubectl_nrl.doctor.cluster_view import ClusterView, by_name
from kubectl_nrl.doctor.finding import Check, Finding, nearest
from nrl_api.rlprofile import Scheduler
from nrl_api.spec.root import Spec
from nrl_operator.manifests.scheduling import pod_priority

_KUEUE = "kueue.x-k8s.io"
_KUEUE_GROUPS = 17
_OLD_KUEUE_GROUPS = 7  # Up to 0.17. Kueue 0.18 takes nine.


def queue(cluster: ClusterView, spec: Spec, scheduler: Scheduler | None) -> Iterator[Finding]:
    if not spec.queue:
        return
    if scheduler not in (None, "kueue"):
        yield Check.QUEUE.unknown(f"whether {scheduler} has a queue {spec.queue}")
    elif not cluster.serves(_KUEUE):
        message = f"Kueue is not installed, so the queue {spec.queue} counts only if KubeRay has a batch scheduler"
        yield Check.QUEUE.warning(message, "name that as the profile's scheduler")
    else:
        yield _exists(cluster, Check.QUEUE, "spec.queue", "LocalQueue", f"localqueues.{_KUEUE}", spec.queue)
        if spec.priority and not pod_priority(spec, scheduler):
            resource = f"workloadpriorityclasses.{_KUEUE}"
            yield _exists(cluster, Check.QUEUE, "spec.priority", "WorkloadPriorityClass", resource, spec.priority)
        if (groups := len(spec.cluster.workers) + spec.cluster.segments - 1) > _KUEUE_GROUPS:
            message = f"Kueue takes {_KUEUE_GROUPS} groups of workers, and roles and segments make {groups}"
            yield Check.QUEUE.problem(message, "raise spec.cluster.topology.segment")
        elif groups > _OLD_KUEUE_GROUPS:
            message = f"roles and segments make {groups} groups of workers, which Kueue before 0.19 may refuse"
            yield Check.QUEUE.warning(message, "raise spec.cluster.topology.segment, or upgrade Kueue")


def devices(cluster: ClusterView, spec: Spec) -> Iterator[Finding]:
    if spec.cluster.compute_domain and not cluster.serves("resource.nvidia.com"):
        yield Check.DEVICES.problem("the cluster has no ComputeDomain resource", "install NVIDIA's DRA driver")
    for role, workers in spec.cluster.workers.items():
        for name in workers.resource_claims or ():
            field = f"spec.cluster.{role}.resourceClaims"
            resource = "resourceclaimtemplates.resource.k8s.io"
            yield _exists(cluster, Check.DEVICES, field, "ResourceClaimTemplate", resource, name)
    if (topology := spec.cluster.topology) and topology.key and cluster.nodes is not None:
        keys = {key for node in cluster.nodes for key in node.labels}
        if topology.key not in keys:
            report = Check.DEVICES.warning if cluster.grows else Check.DEVICES.problem
            yield report(f"no node has the label {topology.key}", nearest(topology.key, keys, "label them"))


def _exists(cluster: ClusterView, check: Check, field: str, kind: str, resource: str, name: str) -> Finding:
    if (found := by_name(cluster.items(resource))) is None:
        return check.unknown(f"{field}: whether there is a {kind} {name}: you may not list them")
    if name in found:
        return check.ok(f"{field}: the {kind} {name} is there")
    return check.problem(f"{field}: there is no {kind} {name}", nearest(name, found, "ask for it"))
