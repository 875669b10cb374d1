"""What queues, gang schedulers, topology and DRA read from a run's objects."""

from nrl_api import names
from nrl_api.rlprofile import Scheduler
from nrl_api.schema.base import Json
from nrl_api.spec.pods import Workers
from nrl_api.spec.root import Spec
from nrl_operator.manifests.containers import RAY
from nrl_operator.manifests.inputs import Owner
from nrl_operator.manifests.merge import merge

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_TOGETHER = ["trainer", "rollout", "auxiliary"]
KUEUE_LABEL = "kueue.x-k8s.io/queue-name"


def queue_labels(owner: Owner, spec: Spec, scheduler: Scheduler | None, attempt: int) -> dict[str, str]:
    """For the RayCluster. KubeRay reads only those of the batch scheduler that it was started with."""
    if not (queue := spec.queue):
        return {}
    labels: dict[Scheduler, dict[str, str | None]] = {
        "kueue": {KUEUE_LABEL: queue, "kueue.x-k8s.io/priority-class": spec.priority},
        "volcano": {"volcano.sh/queue-name": queue, "ray.io/priority-class-name": pod_priority(spec, scheduler)},
        "kai": {"kai.scheduler/queue": queue},
        "yunikorn": {
            "yunikorn.apache.org/queue": queue,
            "yunikorn.apache.org/app-id": f"nrl-{owner.uid}-{attempt}",
            "ray.io/gang-scheduling-enabled": "true",
        },
    }
    chosen = (each for name, each in labels.items() if scheduler in (None, name))
    return {key: value for each in chosen for key, value in each.items() if value}


def pod_priority(spec: Spec, scheduler: Scheduler | None) -> str | None:
    """Kueue has priority classes of its own, which a pod may not name."""
    return None if spec.queue and scheduler in (None, "kueue") else spec.priority


def close_together(template: Json, owner: Owner, spec: Spec, role: str, segment: int) -> Json:
    topology = spec.cluster.topology
    if not topology or role not in (["trainer"] if topology.segment else _TOGETHER):
        return template
    ours = {names.SEGMENT_LABEL: str(segment)}
    term = {"topologyKey": topology.key, "labelSelector": {"matchLabels": ours | {names.UID_LABEL: owner.pod_uid}}}
    others = template["spec"].get("affinity", {}).get("podAffinity", {}).get(_REQUIRED, ())
    affinity = {"podAffinity": {_REQUIRED: [*others, term]}}
    return merge(template, {"metadata": {"labels": ours}, "spec": {"affinity": affinity}})


def claims(owner: Owner, spec: Spec, workers: Workers) -> Json:
    templates = {f"claim-{index}": name for index, name in enumerate(workers.resource_claims or ())}
    if spec.cluster.compute_domain and workers.gpus:
        templates["compute-domain"] = owner.own_name
    if not templates:
        return {}
    ray = {"name": RAY, "resources": {"claims": [{"name": name} for name in templates]}}
    sources = [{"name": name, "resourceClaimTemplateName": template} for name, template in templates.items()]
    return {"spec": {"containers": [ray], "resourceClaims": sources}}


def compute_domain(owner: Owner) -> Json:
    """NVIDIA's DRA driver makes the template. With no count of nodes, a pod waits for no other."""
    spec = {"numNodes": 0, "channel": {"resourceClaimTemplate": {"name": owner.own_name}}}
    metadata = owner.metadata(name=owner.own_name)
    return {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "ComputeDomain", "metadata": metadata, "spec": spec}
