"""The Kubernetes objects that belong to a run, and the patches that change its RayCluster."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from nrl_api import names
from nrl_api.protocol.job_config import Purpose
from nrl_api.schema.base import Json
from nrl_api.spec.cluster import RolloutPods
from nrl_api.spec.pods import Workers
from nrl_api.spec.root import Spec
from nrl_api.status import MemoryEstimate, Reader
from nrl_operator.manifests import (
    disk,
    isolation,
    memory,
    profile,
    ray_start,
    reader_pods,
    sandboxes,
    scheduling,
    services,
)
from nrl_operator.manifests.inputs import Owner, Site
from nrl_operator.manifests.merge import merge
from nrl_operator.manifests.pods import PREFLIGHT, PodTemplates

TEMPLATE_HASH_ANNOTATION = f"{names.GROUP}/shape"
SIZING_HASH_ANNOTATION = f"{names.GROUP}/sizing"
RELEASED_ANNOTATION = f"{names.GROUP}/released-at"
_RELEASED_PATH = f"/metadata/annotations/{RELEASED_ANNOTATION.replace('/', '~1')}"
EXTRA_ROLLOUT_GROUP = "rollout-extra"  # The pods that the operator adds beyond `cluster.rollout.replicas`.
_REPLICA_FIELDS = ("replicas", "minReplicas", "maxReplicas")


def token_secret_name(owner: Owner, token: str) -> str:
    """Names the Secret after its content, so that "already exists" means "is right" and the operator reads none."""
    return f"{owner.name}-token-{hashlib.sha256(token.encode()).hexdigest()[:8]}"


def token_secret(owner: Owner, token: str) -> Json:
    """Returns the Secret from which the run's pods take their Ray token."""
    metadata = owner.metadata(name=token_secret_name(owner, token))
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
    """Returns the objects that must exist before the RayCluster."""
    documents = [token_secret(owner, token)]
    if site.network_policy:
        documents.append(isolation.ingress_policy(owner, site.peers))
    if site.network_policy and (services.services_of(spec) or spec.sandbox_pool):
        documents.append(isolation.egress_policy(owner))
    if site.network_policy and spec.sandbox_pool:
        documents += isolation.sandbox_policies(owner)
    if spec.cluster.compute_domain:
        documents.append(scheduling.compute_domain(owner))
    return documents


def released_cluster_policies(owner: Owner, site: Site, cluster_uid: str) -> list[Json]:
    """Returns the NetworkPolicies of a released RayCluster. The run's own go with it, before the next has made any."""
    if not site.network_policy:
        return []
    name = f"{owner.name}-kept-{cluster_uid[:8]}"
    ingress_metadata = owner.metadata_under(cluster_uid, name=name)
    egress_metadata = owner.metadata_under(cluster_uid, name=f"{name}-egress")
    return [
        isolation.ingress_policy(owner, site.peers) | {"metadata": ingress_metadata},
        isolation.egress_policy(owner) | {"metadata": egress_metadata},
    ]


def ray_cluster(
    owner: Owner,
    spec: Spec,
    site: Site,
    attempt: int,
    token: str,
    avoided_nodes: Sequence[str] = (),
    memory_estimate: MemoryEstimate | None = None,
    disk_estimate: MemoryEstimate | None = None,
) -> Json:
    """Returns the run's RayCluster. The estimates are the preflight's, and become the pods' requests."""
    annotations = {TEMPLATE_HASH_ANNOTATION: template_hash(spec, site)}
    if sizing_hash := memory.sizing_hash(spec):
        annotations[SIZING_HASH_ANNOTATION] = sizing_hash
    annotations |= scheduling.elastic_annotations(spec)
    metadata = owner.metadata(name=owner.name) | {"annotations": annotations}
    metadata["labels"][names.ATTEMPT_LABEL] = str(attempt)
    metadata["labels"] |= scheduling.queue_labels(owner, spec, site.profile.scheduler, attempt)

    templates = PodTemplates(
        owner,
        spec,
        site,
        attempt,
        token_secret=token_secret_name(owner, token),
        avoided_nodes=avoided_nodes,
        disk_requests=disk.requests(disk_estimate, spec, site.profile),
    )
    if memory_estimate:
        requests = memory.within_limits(memory_estimate, templates.memory_limits())
        templates = replace(templates, memory_estimates=requests)
    return {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": metadata, "spec": _cluster_spec(templates)}


def template_hash(spec: Spec, site: Site) -> str:
    """Returns a hash that two runs share if one can use the other's pods, provided that those fit its models."""
    nobody = Owner("", "", "")
    cluster_spec = _cluster_spec(PodTemplates(nobody, spec, site, attempt=0, token_secret=""))
    for group in cluster_spec["workerGroupSpecs"]:
        if group["groupName"] == "rollout" and not spec.queue:  # It is scaled in place.
            group |= dict.fromkeys(_REPLICA_FIELDS)
    queue_labels = scheduling.queue_labels(nobody, spec, site.profile.scheduler, 0)
    service_pods = [
        (service.replicas, services.template(nobody, spec, site, service)) for service in services.services_of(spec)
    ]
    if pool := spec.sandbox_pool:
        service_pods.append((pool.size, sandboxes.template(nobody, spec, site)))
    text = json.dumps([cluster_spec, queue_labels, service_pods], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _cluster_spec(templates: PodTemplates) -> Json:
    cluster = templates.spec.cluster
    groups = [_worker_group(templates, role, workers, segment=1) for role, workers in templates.spec.workers.items()]
    # Further segments come last, since `ScaleRollout` counts on the place of the rollout group.
    for segment in range(2, cluster.segments + 1):
        groups.append(_worker_group(templates, "trainer", cluster.trainer, segment))
    if cluster.rollout and cluster.rollout.max_replicas:
        groups.append(_extra_rollout_group(templates, cluster.rollout))
    groups += sandboxes.reservation(templates.owner, templates.spec, templates.site)
    memory_request = templates.memory_request("head", cluster.head)
    head = {
        "rayStartParams": ray_start.head_parameters(memory_request, ipv6=templates.site.ipv6),
        "template": templates.head(),
    }
    return {"headGroupSpec": head, "workerGroupSpecs": groups}


def _worker_group(templates: PodTemplates, role: str, workers: Workers, segment: int) -> Json:
    spec = templates.spec
    segments = spec.cluster.segments if role == "trainer" else 1
    ray_resources = {names.ray_resource(role): workers.ranks_per_pod}
    if segments > 1:
        ray_resources[names.SEGMENT_RESOURCE] = segment
    template = templates.worker(role, workers, segment)
    memory_request = templates.memory_request(role, workers)
    parameters = ray_start.worker_parameters(template, memory_request, ray_resources, ipv6=templates.site.ipv6)
    if spec.framework:
        parameters |= ray_start.nemo_rl_parameters(workers)
    return {
        "groupName": role if segment == 1 else f"{role}-{segment}",
        **dict.fromkeys(_REPLICA_FIELDS, workers.replicas // segments),
        "rayStartParams": parameters,
        "template": template,
    }


def _extra_rollout_group(templates: PodTemplates, pods: RolloutPods) -> Json:
    """Returns the group that the operator scales. It begins empty, so the run never waits for one of its pods."""
    group = _worker_group(templates, "rollout", pods, segment=1)
    own_labels = {"metadata": {"labels": group["template"]["metadata"]["labels"]}}
    template = merge(profile.with_placement(group["template"], pods.extra_pods), profile.pod_template(pods.extra_pods))
    changes = {"groupName": EXTRA_ROLLOUT_GROUP, "template": merge(template, own_labels)}
    return group | changes | dict.fromkeys(_REPLICA_FIELDS, 0)


def release_patch(cluster_uid: str, now: datetime) -> list[Json]:
    """Returns the JSON patch that leaves the RayCluster without an owner, so that it outlasts its run."""
    return [
        _require_uid(cluster_uid),
        {"op": "add", "path": "/metadata/ownerReferences", "value": []},
        {"op": "add", "path": _RELEASED_PATH, "value": now.isoformat()},
    ]


def adopt_patch(cluster_uid: str, owner: Owner) -> list[Json]:
    """Returns the JSON patch that gives a released RayCluster to that run."""
    return [
        _require_uid(cluster_uid),
        {"op": "add", "path": "/metadata/ownerReferences", "value": owner.metadata()["ownerReferences"]},
        {"op": "remove", "path": _RELEASED_PATH},
    ]


def scale_patch(cluster_uid: str, replicas: int, surplus_pods: list[str], name: str, index: int) -> list[Json]:
    """Returns the JSON patch that resizes a group of rollout pods.

    It names the pods to go, since KubeRay's own choice may fall on a second pod while the first is still terminating.
    """
    group = f"/spec/workerGroupSpecs/{index}"
    return [
        _require_uid(cluster_uid),
        {"op": "test", "path": f"{group}/groupName", "value": name},
        *({"op": "add", "path": f"{group}/{field}", "value": replicas} for field in _REPLICA_FIELDS),
        {"op": "add", "path": f"{group}/scaleStrategy", "value": {"workersToDelete": surplus_pods}},
    ]


def _require_uid(uid: str) -> Json:
    """Returns the operation that keeps a patch from reaching a successor of the same name."""
    return {"op": "test", "path": "/metadata/uid", "value": uid}


def preflight_pod(owner: Owner, spec: Spec, site: Site, attempt: int, purpose: Purpose = "preflight") -> Json:
    """Returns the pod that checks the run. One that checks only the image mounts no storage."""
    if purpose == "image":
        spec = spec.model_copy(update={"storage": None})
    template = PodTemplates(owner, spec, site, attempt, token_secret="").preflight(purpose)
    metadata = owner.metadata(name=f"{owner.name}-{PREFLIGHT}-{owner.uid[:5]}-{attempt}")
    return {"apiVersion": "v1", "kind": "Pod", **merge(template, {"metadata": metadata})}


def reader_pod(owner: Owner, spec: Json, reader: Reader, *, writing: bool = False) -> Json:
    """Returns a pod that only mounts the storage, where the head could run. `spec` has the profile's storage in it."""
    template = reader_pods.template(spec, reader, writing=writing)
    # Without the run's labels, or the operator would wait for it as for one of the run's own.
    labels = {names.ROLE_LABEL: "reader", names.RUN_LABEL: None, names.UID_LABEL: None}
    metadata = owner.metadata(generateName=f"{owner.name}-reader-") | {"labels": labels}
    return {"apiVersion": "v1", "kind": "Pod", **merge(template, {"metadata": metadata})}
