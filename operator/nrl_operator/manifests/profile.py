"""What an RLProfile adds to pods."""

from collections import Counter
from collections.abc import Iterable
from functools import reduce

from nrl_api.rlprofile import ProfileSpec
from nrl_api.schema import object_stores
from nrl_api.schema.base import Json
from nrl_api.spec.pods import CONTROL_PATH, READ_ONLY_CACHE_VARIABLE, EnvVar, Placement, escape_for_kubelet
from nrl_operator.manifests.containers import RAY
from nrl_operator.manifests.merge import layer, merge

MODEL_CACHE = f"{CONTROL_PATH}/models"
_CERTIFICATES = f"{CONTROL_PATH}/certificates"
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT")
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


def placed(template: Json, placement: Placement | None) -> Json:
    if not placement:
        return template
    given = placement.document()
    spec = {field: given[field] for field in ("nodeSelector", "tolerations") if given.get(field)}
    return layer(template, {"spec": spec})


def pod_template(placement: Placement | None) -> Json:
    return placement.pod_template.document() if placement and placement.pod_template else {}


def proxies(variables: Iterable[EnvVar] | None) -> list[Json]:
    return [variable.for_container() for variable in variables or () if _is_proxy(variable)]


def _is_proxy(variable: EnvVar) -> bool:
    return variable.name.upper() in _PROXY_VARIABLES


def for_any_pod(profile: ProfileSpec) -> Json:
    """Also for a service's, which is to reach nothing of the run's."""
    user = profile.user
    ids = {"securityContext": {"runAsUser": user.uid, "runAsGroup": user.gid}} if user else {}
    return placed({"spec": ids}, profile)


def for_storage(profile: ProfileSpec, container: str) -> Json:
    """For a pod whose `container` reads the storage, or downloads."""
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
    return {"spec": pod | ({"containers": [{"name": container, "env": env, "volumeMounts": mounts}]} if env else {})}


def for_ray(profile: ProfileSpec, gpus: int, cache_volume: str | None) -> Json:
    """All but its pod templates. The model cache's volume is the caller's to add, since a run may name it too."""
    ray: Json = {"name": RAY}
    variables = {}
    if mirrors := profile.mirrors:
        variables = {"HF_ENDPOINT": mirrors.hugging_face, "PIP_INDEX_URL": mirrors.python}
    if profile.user or profile.assigned_user:  # The image knows no such user, and compilers keep their caches at home.
        variables |= {"HOME": "/tmp", "USER": "nrl"}
    if cache := profile.model_cache:
        variables |= {READ_ONLY_CACHE_VARIABLE if cache.read_only else "HF_HUB_CACHE": MODEL_CACHE}
        place: Json = {"name": cache_volume, "mountPath": MODEL_CACHE, "subPath": cache.sub_path}
        if cache.read_only:
            place["readOnly"] = True
        ray["volumeMounts"] = [merge({}, place)]
    env = [{"name": name, "value": escape_for_kubelet(value)} for name, value in variables.items() if value]
    own = {"containers": [ray | {"env": env} | (_rdma(profile, gpus) if gpus else {})]}
    template = reduce(merge, [for_any_pod(profile), {"spec": own}, for_storage(profile, RAY)])
    return placed(template, profile.gpu_pods if gpus else None)


def _rdma(profile: ProfileSpec, gpus: int) -> Json:
    if not (rdma := profile.rdma):
        return {}
    devices = Counter(rdma.resources) + Counter({name: n * gpus for name, n in (rdma.resources_per_gpu or {}).items()})
    return {"resources": {"limits": dict(devices)}}
