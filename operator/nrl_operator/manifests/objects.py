"""The objects that belong to a run."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from nrl_api import names
from nrl_api.protocol.job_config import Purpose
from nrl_api.schema.base import Json
from nrl_api.spec.pods import Workers
from nrl_api.spec.root import Spec
from nrl_api.status import MemoryEstimate, Reader
from nrl_operator.manifests import disk, isolation, memory, pods, ray_start, reader_pods, scheduling, services
from nrl_operator.manifests.inputs import Owner, Site
from nrl_operator.manifests.merge import merge

TEMPLATE_HASH_ANNOTATION = f"{names.GROUP}/shape"
SIZING_HASH_ANNOTATION = f"{names.GROUP}/sizing"
RELEASED_ANNOTATION = f"{names.GROUP}/released-at"
_RELEASED_PATH = f"/metadata/annotations/{RELEASED_ANNOTATION.replace('/', '~1')}"
_SIZES = ("replicas", "minReplicas", "maxReplicas")


def _secret_name(owner: Owner, token: str) -> str:
    """Named after its content, so that "already exists" means "is right", and the operator need not read Secrets."""
    return f"{owner.name}-token-{hashlib.sha256(token.encode()).hexdigest()[:8]}"


def token_secret(owner: Owner, token: str) -> Json:
    metadata = owner.metadata(name=_secret_name(owner, token))
    # So that `launch --replace` can wait for it to go. The run that takes the pods over makes the same one again.
    metadata["ownerReferences"][0]["blockOwnerDeletion"] = True
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": metadata,
        "immutable": True,
        "stringData": {"token": token},
    }


def cluster_prerequisites(owner: Owner, spec: Spec, site: Site, token: str) -> list[Json]:
    """What must be there before the RayCluster."""
    policies = [isolation.network_policy(owner, site.peers)] if site.network_policy else []
    if site.network_policy and spec.services:
        policies.append(isolation.egress_policy(owner))
    domain = [scheduling.compute_domain(owner)] if spec.cluster.compute_domain else []
    return [token_secret(owner, token), *policies, *domain]


def released_cluster_policies(owner: Owner, site: Site, cluster_uid: str) -> list[Json]:
    """The NetworkPolicies of a released RayCluster. The run's own go with it, before the next run has made any."""
    if not site.network_policy:
        return []
    name = f"{owner.name}-kept-{cluster_uid[:8]}"
    policies = {name: isolation.network_policy(owner, site.peers), f"{name}-egress": isolation.egress_policy(owner)}
    return [policy | {"metadata": owner.metadata_under(cluster_uid, name=name)} for name, policy in policies.items()]


def ray_cluster(
    owner: Owner,
    spec: Spec,
    site: Site,
    attempt: int,
    token: str,
    avoided: Sequence[str] = (),
    estimate: MemoryEstimate | None = None,
    disk_estimate: MemoryEstimate | None = None,
) -> Json:
    annotations = {TEMPLATE_HASH_ANNOTATION: template_hash(spec, site)}
    if sizing := memory.sizing_hash(spec):
        annotations[SIZING_HASH_ANNOTATION] = sizing
    metadata = owner.metadata(name=owner.name) | {"annotations": annotations}
    metadata["labels"][names.ATTEMPT_LABEL] = str(attempt)
    metadata["labels"] |= scheduling.queue_labels(owner, spec, site.profile.scheduler, attempt)
    templates = pods.Templates(owner, spec, site, attempt, _secret_name(owner, token), avoided)
    templates = replace(templates, disk_requests=disk.requests(disk_estimate, spec, site.profile))
    if estimate:
        templates = replace(templates, estimates=memory.within_limits(estimate, templates.memory_limits()))
    return {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": metadata, "spec": _groups(templates)}


def template_hash(spec: Spec, site: Site) -> str:
    """The same for two runs if one can use the other's pods, provided that those were sized for its models."""
    nobody = Owner("", "", "")
    groups = _groups(pods.Templates(nobody, spec, site, attempt=0, secret=""))
    for group in groups["workerGroupSpecs"]:
        if group["groupName"] == "rollout" and not spec.queue:  # It is scaled in place.
            group |= dict.fromkeys(_SIZES)
    sides = [(each.replicas, services.template(nobody, spec, site, each)) for each in spec.services or ()]
    whole = [groups, scheduling.queue_labels(nobody, spec, site.profile.scheduler, 0), sides]
    return hashlib.sha256(json.dumps(whole, sort_keys=True).encode()).hexdigest()[:16]


def _group(templates: pods.Templates, role: str, workers: Workers, segment: int) -> Json:
    spec = templates.spec
    segments = spec.cluster.segments if role == "trainer" else 1
    resources = {names.ray_resource(role): workers.ranks_per_pod}
    resources |= {names.SEGMENT_RESOURCE: segment} if segments > 1 else {}
    template = templates.worker(role, workers, segment)
    memory_request = templates.memory_request(role, workers)
    parameters = ray_start.worker_parameters(template, memory_request, resources, ipv6=templates.site.ipv6)
    if spec.framework:
        parameters |= ray_start.nemo_rl_parameters(workers)
    return {
        "groupName": role if segment == 1 else f"{role}-{segment}",
        **dict.fromkeys(_SIZES, workers.replicas // segments),
        "rayStartParams": parameters,
        "template": template,
    }


def _groups(templates: pods.Templates) -> Json:
    spec = templates.spec
    groups = [_group(templates, role, workers, 1) for role, workers in spec.cluster.workers.items()]
    # After the others, since `scale_patch` counts on the place of the rollout pods.
    groups += [_group(templates, "trainer", spec.cluster.trainer, at) for at in range(2, spec.cluster.segments + 1)]
    memory_request = templates.memory_request("head", spec.cluster.head)
    head = {
        "rayStartParams": ray_start.head_parameters(memory_request, ipv6=templates.site.ipv6),
        "template": templates.head(),
    }
    return {"headGroupSpec": head, "workerGroupSpecs": groups}


def release_patch(uid: str, now: datetime) -> list[Json]:
    return [
        {"op": "test", "path": "/metadata/uid", "value": uid},
        {"op": "add", "path": "/metadata/ownerReferences", "value": []},
        {"op": "add", "path": _RELEASED_PATH, "value": now.isoformat()},
    ]


def adopt_patch(uid: str, owner: Owner) -> list[Json]:
    return [
        {"op": "test", "path": "/metadata/uid", "value": uid},
        {"op": "add", "path": "/metadata/ownerReferences", "value": owner.metadata()["ownerReferences"]},
        {"op": "remove", "path": _RELEASED_PATH},
    ]


def scale_patch(uid: str, replicas: int, surplus: list[str]) -> list[Json]:
    """Names the pods to go. KubeRay's own choice may fall on a second pod while the first is still leaving."""
    group = "/spec/workerGroupSpecs/1"
    return [
        {"op": "test", "path": "/metadata/uid", "value": uid},
        {"op": "test", "path": f"{group}/groupName", "value": "rollout"},
        *({"op": "add", "path": f"{group}/{size}", "value": replicas} for size in _SIZES),
        {"op": "add", "path": f"{group}/scaleStrategy", "value": {"workersToDelete": surplus}},
    ]


def preflight_pod(owner: Owner, spec: Spec, site: Site, attempt: int, purpose: Purpose = "preflight") -> Json:
    spec = spec.model_copy(update={"storage": None}) if purpose == "image" else spec
    template = pods.Templates(owner, spec, site, attempt, secret="").preflight(purpose)
    metadata = owner.metadata(name=f"{owner.name}-{pods.PREFLIGHT}-{owner.uid[:5]}-{attempt}")
    return {"apiVersion": "v1", "kind": "Pod", **merge(template, {"metadata": metadata})}


def reader_pod(owner: Owner, spec: Json, reader: Reader, *, writing: bool = False) -> Json:
    """A pod that only holds the storage open, where the head could run. `spec` has the profile's storage filled in."""
    template = reader_pods.template(spec, reader, writing=writing)
    # Without the run's labels, or the operator would wait for it as for one of the run's own.
    labels = {names.ROLE_LABEL: "reader", names.RUN_LABEL: None, names.UID_LABEL: None}
    metadata = owner.metadata(generateName=f"{owner.name}-reader-") | {"labels": labels}
    return {"apiVersion": "v1", "kind": "Pod", **merge(template, {"metadata": metadata})}
