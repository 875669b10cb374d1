"""The volumes of a run's pods: its storage, the profile's model cache, and `spec.mounts`."""

from nrl_api.rlprofile import ProfileSpec
from nrl_api.schema.base import Json
from nrl_api.spec.recovery import Storage
from nrl_api.spec.root import Spec
from nrl_operator.manifests.containers import RAY, STORAGE_VOLUME, list_in
from nrl_operator.manifests.merge import merge

_MODEL_CACHE_VOLUME = "nrl-models"
_VOLUME_MOUNT_FIELDS = ("mountPath", "subPath", "readOnly")


def volume_mount(volume: str, path: str) -> Json:
    return {"name": volume, "mountPath": path}


def storage_volume(storage: Storage | None) -> Json:
    """Returns the volume of the run's storage. With an object store, it is only scratch space."""
    claim = storage.claim_name if storage else None
    source: Json = {"persistentVolumeClaim": {"claimName": claim}} if claim else {"emptyDir": {}}
    return {"name": STORAGE_VOLUME} | source


def storage_credentials(storage: Storage | None) -> Json:
    """Returns the fields that give a container the object store's keys, if the run has any."""
    return {"envFrom": [{"secretRef": {"name": storage.secret_name}}]} if storage and storage.secret_name else {}


def with_storage_credentials(template: Json, storage: Storage | None) -> Json:
    """Adds the keys to the Ray container. This comes after all layers, since a layer's `envFrom` replaces the list."""
    credentials = storage_credentials(storage)
    for container in list_in(template["spec"], "containers"):
        if credentials and container.get("name") == RAY:
            ray = {"name": RAY, "envFrom": [*container.get("envFrom", ()), *credentials["envFrom"]]}
            return merge(template, {"spec": {"containers": [ray]}})
    return template


def model_cache_volume(spec: Spec, profile: ProfileSpec) -> tuple[str | None, list[Json]]:
    """Returns the name of the volume that holds the model cache, and that volume unless it is the storage's."""
    if not profile.model_cache:
        return None, []
    claim = profile.model_cache.claim_name
    name = _volume_by_claim(spec, profile)[claim]
    if name != _MODEL_CACHE_VOLUME:
        return name, []
    return name, [{"name": name} | _claim_source(claim, spec, profile)]


def user_mounts(spec: Spec, profile: ProfileSpec) -> tuple[list[Json], list[Json]]:
    """Returns `spec.mounts` as a container's volume mounts and a pod's volumes."""
    volume_by_claim = _volume_by_claim(spec, profile)
    volume_mounts = []
    volumes = []
    for index, mount in enumerate(spec.mounts or ()):
        source = mount.document()
        source.pop("name", None)
        mount_fields = {field: source.pop(field) for field in _VOLUME_MOUNT_FIELDS if field in source}
        new_name = f"mount-{index}-{mount.name}" if mount.name else f"mount-{index}"
        name = new_name
        if claim := mount.persistent_volume_claim:
            name = volume_by_claim.setdefault(claim.claim_name, new_name)
            source = _claim_source(claim.claim_name, spec, profile)
        volume_mounts.append({"name": name} | mount_fields)
        if name == new_name:
            volumes.append({"name": name} | source)
    return volume_mounts, volumes


def _volume_by_claim(spec: Spec, profile: ProfileSpec) -> dict[str, str]:
    """Returns the volume that each of our own claims has. A pod that names one claim in two volumes never starts."""
    volume_by_claim = {}
    if profile.model_cache:
        volume_by_claim[profile.model_cache.claim_name] = _MODEL_CACHE_VOLUME
    if spec.storage and spec.storage.claim_name:
        volume_by_claim[spec.storage.claim_name] = STORAGE_VOLUME
    return volume_by_claim


def _claim_source(claim: str, spec: Spec, profile: ProfileSpec) -> Json:
    """Attaches a claim that nothing writes as read-only, which keeps an fsGroup from changing its files."""
    cache = profile.model_cache
    written_claims = [cache.claim_name] if cache and not cache.read_only else []
    for mount in spec.mounts or ():
        if mount.persistent_volume_claim and not mount.read_only:
            written_claims.append(mount.persistent_volume_claim.claim_name)
    source: Json = {"claimName": claim}
    if claim not in written_claims:
        source["readOnly"] = True
    return {"persistentVolumeClaim": source}
