"""How much disk a pod requests. With an object store, each pod downloads its models to its node."""

from nrl_api.rlprofile import ProfileSpec
from nrl_api.schema.base import Json
from nrl_api.spec.root import Spec
from nrl_api.status import MemoryEstimate
from nrl_operator.manifests.containers import RAY, container_named, object_in
from nrl_operator.manifests.merge import merge

_DISK = "ephemeral-storage"


def requests(estimate: MemoryEstimate | None, spec: Spec, profile: ProfileSpec) -> dict[str, str]:
    """Returns the request of each role that has one, from the preflight's estimate."""
    # Kueue never admits a pod that requests a resource which its ClusterQueue does not cover, and few cover this one.
    in_kueue = bool(spec.queue) and profile.scheduler in (None, "kueue")
    should_request = not in_kueue if profile.request_disk is None else profile.request_disk
    if not estimate or not should_request:
        return {}
    sizes: dict[str, str] = estimate.document()
    if profile.model_cache and not profile.model_cache.read_only:
        # The models go there, but the head still keeps the data sets.
        return {role: size for role, size in sizes.items() if role == "head"}
    return sizes


def with_request(template: Json, size: str | None) -> Json:
    """Adds the request, unless a template has given the Ray container a request or a limit of its own."""
    resources = object_in(container_named(template, RAY), "resources")
    if not size or any(_DISK in object_in(resources, kind) for kind in ("requests", "limits")):
        return template
    return merge(template, {"spec": {"containers": [{"name": RAY, "resources": {"requests": {_DISK: size}}}]}})
