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


def default_request(role: str, pods: Pods) -> str:
    """Returns the request where there is no estimate, as for an entrypoint or with an older trainer image."""
    if role == "episodes" or not isinstance(pods, Workers):
        return "2Gi"
    return f"{8 * pods.gpus}Gi" if pods.gpus else "4Gi"


def limit_in(template: Json) -> str | None:
    """Returns the Ray container's memory limit, in a form that `memory` takes."""
    with suppress(LookupError, TypeError, ValueError):  # The API server says what is wrong with a template.
        (ray,) = (container for container in template["spec"]["containers"] if container["name"] == RAY)
        mebibytes = quantity.parse(ray["resources"]["limits"]["memory"]) // quantity.ONE // _MIB
        return f"{mebibytes}Mi" if mebibytes > 0 else None
    return None


def within_limits(estimate: MemoryEstimate, limits: Mapping[str, str]) -> dict[str, str]:
    """Returns each role's request. Kubernetes refuses one that is above the limit which a template sets."""
    return {role: min(size, limits.get(role, size), key=in_bytes) for role, size in estimate.document().items()}


def with_limits(spec: Spec, limits: Mapping[str, str]) -> Spec:
    """Returns the spec with each role's limit as its `memory`, so that the preflight knows of limits in templates."""
    groups = {
        role: pods.model_copy(update={"memory": limit})
        for role, limit in limits.items()
        # The default episodes pod has no section, and an older image would refuse one.
        if (pods := getattr(spec.cluster, role))
    }
    return spec.model_copy(update={"cluster": spec.cluster.model_copy(update=groups)})


def sizing_hash(spec: Spec) -> str | None:
    """Returns a hash of what mainly decides the workers' memory and disk estimates, or None if no request uses one."""
    groups = (spec.cluster.trainer, spec.cluster.rollout, spec.cluster.auxiliary)
    downloads_to_disk = spec.storage and spec.storage.uri
    if not spec.model or (all(pods.memory for pods in groups if pods) and not downloads_to_disk):
        return None
    algorithm = spec.algorithm
    model_name = spec.model.from_run.name if spec.model.from_run else spec.model.name
    policy = [spec.mode, model_name, bool(spec.model.lora)]
    further_models = [algorithm.has_reference, algorithm.has_critic, algorithm.critic.model]
    auxiliary = [auxiliary_model.model for auxiliary_model in spec.auxiliary_models or ()]
    return hashlib.sha256(json.dumps([policy, further_models, auxiliary]).encode()).hexdigest()[:16]
