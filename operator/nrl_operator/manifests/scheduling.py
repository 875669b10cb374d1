"""What queues, gang schedulers, topology and DRA read from a run's objects."""

from nrl_api import names
from nrl_api.rlprofile import Scheduler
from nrl_api.schema.base import Json
from nrl_api.spec.pods import Workers
from nrl_api.spec.root import Spec
from nrl_operator.manifests.containers import RAY, REQUIRED_AFFINITY
from nrl_operator.manifests.inputs import Owner
from nrl_operator.manifests.merge import merge

KUEUE_LABEL = "kueue.x-k8s.io/queue-name"
# Kueue gives the pods this gate if it takes the annotation of the same name.
ELASTIC_JOB = "kueue.x-k8s.io/elastic-job"
_ROLES_WITH_MODELS = ["trainer", "rollout", "auxiliary"]


def queue_labels(owner: Owner, spec: Spec, scheduler: Scheduler | None, attempt: int) -> dict[str, str]:
    """Returns the RayCluster's labels for that scheduler, or for all if the profile names none.

    KubeRay reads only those of the batch scheduler that it was started with.
    """
    queue = spec.queue
    if not queue:
        return {}
    labels_by_scheduler: dict[Scheduler, dict[str, str | None]] = {
        "kueue": {KUEUE_LABEL: queue, "kueue.x-k8s.io/priority-class": spec.priority},
        "volcano": {"volcano.sh/queue-name": queue, "ray.io/priority-class-name": pod_priority(spec, scheduler)},
        "kai": {"kai.scheduler/queue": queue},
        "yunikorn": {
            "yunikorn.apache.org/queue": queue,
            "yunikorn.apache.org/app-id": f"nrl-{owner.uid}-{attempt}",
            "ray.io/gang-scheduling-enabled": "true",
        },
    }
    labels: dict[str, str] = {}
    for name, scheduler_labels in labels_by_scheduler.items():
        if scheduler in (None, name):
            labels |= {key: value for key, value in scheduler_labels.items() if value}
    return labels


def elastic_annotations(spec: Spec) -> dict[str, str]:
    """Asks Kueue to admit each change of size by itself, also in a namespace's default queue."""
    return {ELASTIC_JOB: "true"} if spec.cluster.rollout and spec.cluster.rollout.max_replicas else {}


def pod_priority(spec: Spec, scheduler: Scheduler | None) -> str | None:
    """Returns the pods' PriorityClass. Kueue has priority classes of its own, which a pod may not name."""
    return None if spec.queue and scheduler in (None, "kueue") else spec.priority


def with_topology_affinity(template: Json, owner: Owner, spec: Spec, role: str, segment: int) -> Json:
    """Keeps the pods of one trainer segment, or else all pods with models, within one topology domain."""
    topology = spec.cluster.topology
    if not topology:
        return template
    if role not in (["trainer"] if topology.segment else _ROLES_WITH_MODELS):
        return template
    segment_label = {names.SEGMENT_LABEL: str(segment)}
    selector = {"matchLabels": segment_label | {names.UID_LABEL: owner.pod_uid}}
    term = {"topologyKey": topology.key, "labelSelector": selector}
    existing_terms = template["spec"].get("affinity", {}).get("podAffinity", {}).get(REQUIRED_AFFINITY, ())
    affinity = {"podAffinity": {REQUIRED_AFFINITY: [*existing_terms, term]}}
    return merge(template, {"metadata": {"labels": segment_label}, "spec": {"affinity": affinity}})


def resource_claims(owner: Owner, spec: Spec, workers: Workers) -> Json:
    """Returns the layer of a pod template with the workers' DRA claims."""
    templates = {f"claim-{index}": name for index, name in enumerate(workers.resource_claims or ())}
    if spec.cluster.compute_domain and workers.gpus:
        templates["compute-domain"] = owner.unique_name
    if not templates:
        return {}
    ray = {"name": RAY, "resources": {"claims": [{"name": name} for name in templates]}}
    sources = [{"name": name, "resourceClaimTemplateName": template} for name, template in templates.items()]
    return {"spec": {"containers": [ray], "resourceClaims": sources}}


def compute_domain(owner: Owner) -> Json:
    """Returns the run's ComputeDomain, for which NVIDIA's DRA driver makes the claim template."""
    # With no count of nodes, a pod waits for no other.
    spec = {"numNodes": 0, "channel": {"resourceClaimTemplate": {"name": owner.unique_name}}}
    metadata = owner.metadata(name=owner.unique_name)
    return {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "ComputeDomain", "metadata": metadata, "spec": spec}
