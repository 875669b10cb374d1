"""What an RLProfile adds to pods. Each `for_` function returns a layer of a pod template."""

from collections import Counter
from collections.abc import Iterable

from nrl_api.rlprofile import ProfileSpec
from nrl_api.schema import object_stores
from nrl_api.schema.base import Json
from nrl_api.spec.pods import CONTROL_PATH, READ_ONLY_CACHE_VARIABLE, EnvVar, Placement, escape_for_kubelet
from nrl_operator.manifests.containers import RAY
from nrl_operator.manifests.merge import layer, merge, without_nulls

MODEL_CACHE = f"{CONTROL_PATH}/models"
_CERTIFICATES = f"{CONTROL_PATH}/certificates"
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT")
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


def with_placement(template: Json, placement: Placement | None) -> Json:
    """Adds the node selector and the tolerations of a profile, a role or a service."""
    if not placement:
        return template
    document = placement.document()
    pod = {field: document[field] for field in ("nodeSelector", "tolerations") if document.get(field)}
    return layer(template, {"spec": pod})


def pod_template(placement: Placement | None) -> Json:
    """Returns the `podTemplate` of a profile, a role or a service, or an empty one."""
    return placement.pod_template.document() if placement and placement.pod_template else {}


def proxy_variables(variables: Iterable[EnvVar] | None) -> list[Json]:
    return [variable.for_container() for variable in variables or () if _is_proxy(variable)]


def _is_proxy(variable: EnvVar) -> bool:
    return variable.name.upper() in _PROXY_VARIABLES


def for_any_pod(profile: ProfileSpec) -> Json:
    """Returns the user and the placement. It suits even a service's pod, which is to reach nothing of the run's."""
    user = profile.user
    pod = {"securityContext": {"runAsUser": user.uid, "runAsGroup": user.gid}} if user else {}
    return with_placement({"spec": pod}, profile)


def for_storage(profile: ProfileSpec, container: str) -> Json:
    """Returns the identity, certificates and variables for a pod whose `container` reads the storage, or downloads."""
    pod: Json = {"serviceAccountName": profile.service_account_name} if profile.service_account_name else {}
    env = []
    mounts = []
    if bundle := profile.ca_bundle:
        source = {"name": bundle.config_map, "items": [{"key": bundle.key, "path": "ca.crt"}]}
        pod["volumes"] = [{"name": "nrl-certificates", "configMap": source}]
        mounts = [{"name": "nrl-certificates", "mountPath": _CERTIFICATES, "readOnly": True}]
        env = [{"name": name, "value": f"{_CERTIFICATES}/ca.crt"} for name in _CA_VARIABLES]
    for variable in profile.env or ():
        if container == RAY or _is_proxy(variable) or variable.name.startswith(object_stores.VARIABLE_PREFIXES):
            env.append(variable.for_container())
    if env:
        pod["containers"] = [{"name": container, "env": env, "volumeMounts": mounts}]
    return {"spec": pod}


def for_ray(profile: ProfileSpec, gpus: int, cache_volume: str | None) -> Json:
    """Returns all that the profile gives a Ray pod, except its pod templates.

    The model cache's volume is the caller's to add, since a run may name its claim too.
    """
    ray: Json = {"name": RAY}
    variables = {}
    if mirrors := profile.mirrors:
        variables = {"HF_ENDPOINT": mirrors.hugging_face, "PIP_INDEX_URL": mirrors.python}
    if profile.user or profile.assigned_user:  # The image knows no such user, and compilers keep their caches at home.
        variables |= {"HOME": "/tmp", "USER": "nrl"}
    if cache := profile.model_cache:
        cache_variable = READ_ONLY_CACHE_VARIABLE if cache.read_only else "HF_HUB_CACHE"
        variables[cache_variable] = MODEL_CACHE
        mount: Json = {"name": cache_volume, "mountPath": MODEL_CACHE, "subPath": cache.sub_path}
        if cache.read_only:
            mount["readOnly"] = True
        ray["volumeMounts"] = [without_nulls(mount)]
    ray["env"] = [{"name": name, "value": escape_for_kubelet(value)} for name, value in variables.items() if value]
    if gpus and (rdma := profile.rdma):
        per_gpu = {name: count * gpus for name, count in (rdma.resources_per_gpu or {}).items()}
        ray["resources"] = {"limits": dict(Counter(rdma.resources) + Counter(per_gpu))}

    template = merge(for_any_pod(profile), {"spec": {"containers": [ray]}})
    template = merge(template, for_storage(profile, RAY))
    return with_placement(template, profile.gpu_pods if gpus else None)
