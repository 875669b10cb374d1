"""Finds the claims, Secrets and ConfigMaps that a run names, and checks the latter two. No value is ever shown."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from kubectl_nrl.doctor.cluster_view import ClusterView, by_name
from kubectl_nrl.doctor.finding import Check, Finding, Verdict, nearest
from nrl_api.schema import object_stores
from nrl_api.spec.root import Spec
from nrl_operator.manifests.inputs import Site

Kind = Literal["claim", "Secret", "ConfigMap"]
# The spec has these in the same forms as a pod does.
_SOURCES: dict[str, Kind] = {
    "persistentVolumeClaim": "claim",
    **dict.fromkeys(("secret", "secretRef", "secretKeyRef", "imagePullSecrets"), "Secret"),
    **dict.fromkeys(("configMap", "configMapRef", "configMapKeyRef"), "ConfigMap"),
}


@dataclass(frozen=True)
class ObjectReference:
    field: str
    kind: Kind
    name: str
    keys: tuple[str, ...] = ()
    optional: bool = False
    other_keys: tuple[tuple[str, ...], ...] = ()  # Sets that would do in place of `keys`.


def named_by(spec: Spec, site: Site) -> list[ObjectReference]:
    found = []
    storage = spec.storage
    git = spec.code and spec.code.git
    if storage and storage.claim_name:
        found.append(ObjectReference("spec.storage.claimName", "claim", storage.claim_name))
    if storage and storage.uri and storage.secret_name:
        key_sets = object_stores.store_of(storage.uri).secret_keys
        found.append(
            ObjectReference(
                "spec.storage.secretName", "Secret", storage.secret_name, key_sets[0], other_keys=key_sets[1:]
            )
        )
    if git and git.secret_name:
        found.append(ObjectReference("spec.code.git.secretName", "Secret", git.secret_name, ("username", "password")))
    document = spec.document()
    for field in ("env", "envFrom", "mounts", "cluster", "services"):
        found += _within(document.get(field), f"spec.{field}")
    found += _within(site.pod_template, "the chart's runs.podTemplate")
    profile = site.profile
    for field in ("env", "podTemplate", *(["gpuPods"] if spec.cluster.gpus else [])):
        found += _within(profile.document().get(field), f"the profile's {field}")
    if cache := profile.model_cache:
        found.append(ObjectReference("the profile's modelCache", "claim", cache.claim_name))
    if bundle := profile.ca_bundle:
        found.append(ObjectReference("the profile's caBundle", "ConfigMap", bundle.config_map, (bundle.key,)))
    pulls = {"the chart's images.pullSecrets": site.image_pull_secrets}
    pulls["the profile's imagePullSecrets"] = profile.image_pull_secrets or []
    return found + [ObjectReference(field, "Secret", name, optional=True) for field in pulls for name in pulls[field]]


def _within(value: object, path: str, field: str = "") -> Iterator[ObjectReference]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _within(item, f"{path}[{index}]", field)
    elif isinstance(value, dict) and field in _SOURCES:
        name = value.get("name") or value.get("secretName") or value.get("claimName")
        items = value.get("items")
        holders = [value, *(items if isinstance(items, list) else ())]
        keys = tuple(str(each["key"]) for each in holders if isinstance(each, dict) and "key" in each)
        if isinstance(name, str):
            # The kubelet tries a pull without a Secret that is missing.
            yield ObjectReference(path, _SOURCES[field], name, keys, bool(value.get("optional")) or "Pull" in field)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _within(item, f"{path}.{key}", key)


def config(cluster: ClusterView, references: Sequence[ObjectReference]) -> Iterator[Finding]:
    for kind, name in dict.fromkeys((each.kind, each.name) for each in references if each.kind != "claim"):
        uses = [each for each in references if (each.kind, each.name) == (kind, name)]
        resource = f"{kind.lower()}s"
        fields = ", ".join(use.field for use in uses)
        found = cluster.get(resource, name)
        if found is None:
            yield Check.CONFIG.unknown(f"{fields}: whether there is a {kind} {name}: you may not read it")
        elif not found:
            yield Check.CONFIG.finding(
                Verdict.WARNING if all(use.optional for use in uses) else Verdict.PROBLEM,
                f"{fields}: there is no {kind} {name} in {cluster.namespace}",
                nearest(name, by_name(cluster.items(resource)) or (), "create it"),
            )
        else:
            keys = [*found.get("data", ()), *found.get("binaryData", ())]
            faults = [
                Check.CONFIG.finding(
                    Verdict.WARNING if use.optional else Verdict.PROBLEM,
                    f"{use.field}: the {kind} {name} has no key {key}",
                    nearest(key, keys, "add it"),
                )
                for use in uses
                if not any(set(other_keys) <= set(keys) for other_keys in use.other_keys)
                for key in use.keys
                if key not in keys
            ]
            yield from faults or [Check.CONFIG.ok(f"{fields}: the {kind} {name} is there")]
