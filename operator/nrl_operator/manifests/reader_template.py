"""What a reader pod takes from the templates of a run's head. It is like the head's reporter, alone in a pod."""

from functools import reduce

from nrl_api.rlprofile import ProfileSpec, plain_secrets
from nrl_api.schema.base import Json
from nrl_operator.manifests import identity, network
from nrl_operator.manifests.containers import REPORTER, STORAGE_VOLUME, container_named, list_in, object_in
from nrl_operator.manifests.merge import layer
from nrl_operator.manifests.profile import for_any_pod, for_storage, pod_template

# These decide whether a pod is admitted, where it runs, who it is and what it can reach.
_POD_FIELDS = (
    "serviceAccountName",
    "securityContext",
    "hostUsers",
    "runtimeClassName",
    "priorityClassName",
    "nodeName",
    "nodeSelector",
    "tolerations",
    "imagePullSecrets",
    "dnsPolicy",
    "dnsConfig",
    "hostAliases",
)
_CONTAINER_FIELDS = ("name", "imagePullPolicy", "env", "envFrom", "resources", "securityContext", "volumeMounts")


def of_site(chart_template: Json, profile: ProfileSpec) -> Json:
    """Layers the chart's template and the profile as the head does. The result goes into the run's status."""
    defaults = {"metadata": network.OUTSIDE_THE_MESH, "spec": {"securityContext": identity.security_context(profile)}}
    layers = [
        _without_plain_secrets(part_of(chart_template)),
        for_any_pod(profile),
        for_storage(profile, REPORTER),
        part_of(pod_template(profile)),
        {"spec": {"securityContext": {"fsGroup": profile.fs_group}} if profile.fs_group else {}},
    ]
    return reduce(layer, layers, defaults)


def part_of(template: Json) -> Json:
    """Returns the part of a head's template that applies to a reader."""
    spec = object_in(template, "spec")
    pod = _only(spec, _POD_FIELDS)
    # Affinity to other pods may name the run's, which are gone.
    if node_affinity := object_in(spec, "affinity").get("nodeAffinity"):
        pod["affinity"] = {"nodeAffinity": node_affinity}
    reporter = container_named(template, REPORTER)
    if reporter:
        pod["containers"] = [_only(reporter, _CONTAINER_FIELDS)]
    mounted = [STORAGE_VOLUME, *(mount.get("name") for mount in list_in(reporter, "volumeMounts"))]
    if volumes := [volume for volume in list_in(spec, "volumes") if volume.get("name") in mounted]:
        pod["volumes"] = volumes
    return {"metadata": _only(object_in(template, "metadata"), ("labels", "annotations")), "spec": pod}


def _without_plain_secrets(template: Json) -> Json:
    """Drops variables that hold secrets, since everyone who sees a run sees its status."""
    reporter = container_named(template, REPORTER)
    if "env" not in reporter:
        return template
    harmless = [variable for variable in list_in(reporter, "env") if not any(plain_secrets(variable))]
    return template | {"spec": template["spec"] | {"containers": [reporter | {"env": harmless}]}}


def _only(document: Json, fields: tuple[str, ...]) -> Json:
    return {field: document[field] for field in fields if field in document}
