"""How much memory a pod requests: its own `memory`, else the preflight's estimate, else a default."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress

from nrl_api.schema import quantity
from nrl_api.schema.base import Json
from nrl_api.schema.quantity import in_bytes
from nrl_api.spec.pods import Pods, Workers
from nrl_api.spec.root import Spec
from nrl_api.status import MemoryEstimate
from nrl_operator.manifests.containers import RAY

_MIB = 2**20


def default_request(pods: Pods) -> str:
    """The request where there is no estimate, as for an entrypoint or with an older trainer image."""
    return f"{8 * pods.gpus or 4}Gi" if isinstance(pods, Workers) else "2Gi"


def limit_in(template: Json) -> str | None:
    """The Ray container's memory limit, in a form that `memory` takes."""
    with suppress(LookupError, TypeError, ValueError):  # The API server says what is wrong with a template.
        (ray,) = (container for container in template["spec"]["containers"] if container["name"] == RAY)
        mebibytes = quantity.parse(ray["resources"]["limits"]["memory"]) // quantity.ONE // _MIB
        return f"{mebibytes}Mi" if mebibytes > 0 else None
    return None


def within_limits(estimate: MemoryEstimate, limits: Mapping[str, str]) -> dict[str, str]:
    """Each role's request. Kubernetes refuses one that is above the limit which a template sets."""
    return {role: min(size, limits.get(role, size), key=in_bytes) for role, size in estimate.document().items()}


def with_limits(spec: Spec, limits: Mapping[str, str]) -> Spec:
    """The spec with each role's limit as its `memory`, so that the preflight knows of the limits in templates."""
    groups = {role: getattr(spec.cluster, role).model_copy(update={"memory": limit}) for role, limit in limits.items()}
    return spec.model_copy(update={"cluster": spec.cluster.model_copy(update=groups)})


def sizing_hash(spec: Spec) -> str | None:
    """A hash of what mainly decides the workers' estimates of memory and disk. None if no request comes from one."""
    groups = (spec.cluster.trainer, spec.cluster.rollout, spec.cluster.auxiliary)
    downloads_to_disk = spec.storage and spec.storage.uri
    if not spec.model or (all(pods.memory for pods in groups if pods) and not downloads_to_disk):
        return None
    algorithm = spec.algorithm
    policy = [spec.mode, spec.model.name, bool(spec.model.lora)]
    others = [algorithm.has_reference, algorithm.has_critic, algorithm.critic.model]
    auxiliary = [each.model for each in spec.auxiliary_models or ()]
    return hashlib.sha256(json.dumps([policy, others, auxiliary]).encode()).hexdigest()[:16]
