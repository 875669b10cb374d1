"""The pod through which the plugin reaches the storage of a run that has no head."""

from functools import reduce

from nrl_api.schema.base import Json
from nrl_api.spec.pods import STORAGE_PATH, EnvVar
from nrl_api.spec.recovery import Storage
from nrl_api.status import Reader
from nrl_operator.manifests import gpus, identity, profile, reader_template, volumes
from nrl_operator.manifests.containers import (
    CONTAINER_SECURITY,
    POD_SECURITY,
    REPORTER,
    REPORTER_RESOURCES,
    STORAGE_VOLUME,
    list_in,
    pull_secrets,
)
from nrl_operator.manifests.merge import layer, without_nulls

_LIFETIME_SECONDS = 900


def template(spec: Json, reader: Reader, *, writing: bool) -> Json:
    """Layers our defaults, the site's part from the status, and the run's own settings for its head."""
    storage = Storage.model_validate(spec["storage"])
    site = {"metadata": reader.metadata or {}, "spec": reader.pod or {}}
    head_template = reader_template.part_of(spec.get("cluster", {}).get("head", {}).get("podTemplate", {}))
    layered = reduce(layer, [site, _from_spec(spec), head_template], _defaults(storage, reader, writing=writing))

    pod = layered["spec"]
    (container,) = pod["containers"]
    volume_names = [volume.get("name") for volume in list_in(pod, "volumes")]
    # A template may mount one of the head's own volumes, which this pod lacks.
    mounts = [mount for mount in list_in(container, "volumeMounts") if mount.get("name") in volume_names]
    container = container | {"volumeMounts": mounts}
    if credentials := volumes.storage_credentials(storage):
        container["envFrom"] = [*list_in(container, "envFrom"), *credentials["envFrom"]]
    pod = pod | {"containers": [container]}
    if not writing:
        pod["securityContext"] = identity.without_fs_group(pod.get("securityContext", {}))
    return gpus.hidden_unless_requested(layered | {"spec": pod})


def _defaults(storage: Storage, reader: Reader, *, writing: bool) -> Json:
    container = {
        "name": REPORTER,
        "image": reader.image,
        "command": ["sleep", str(_LIFETIME_SECONDS)],
        "resources": REPORTER_RESOURCES,
        "securityContext": CONTAINER_SECURITY,
        "volumeMounts": [{"name": STORAGE_VOLUME, "mountPath": STORAGE_PATH, "readOnly": not writing}],
    }
    pod = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 0,
        "automountServiceAccountToken": False,
        "serviceAccountName": reader.service_account_name,
        # A status without `metadata` is from an earlier release, whose `pod` has only what differs from this.
        "securityContext": None if reader.metadata else POD_SECURITY,
        "containers": [container],
        "volumes": [volumes.storage_volume(storage)],
        **pull_secrets(reader.image_pull_secrets),
    }
    return without_nulls({"metadata": {"labels": identity.cloud_labels(storage)}, "spec": pod})


def _from_spec(spec: Json) -> Json:
    head = spec.get("cluster", {}).get("head", {})
    pod = {field: head[field] for field in ("nodeSelector", "tolerations") if field in head}
    if "fsGroup" in spec:
        pod["securityContext"] = {"fsGroup": spec["fsGroup"]}
    proxies = profile.proxy_variables(map(EnvVar.model_validate, spec.get("env", ())))
    return {"spec": pod | {"containers": [{"name": REPORTER, "env": proxies}]}}
