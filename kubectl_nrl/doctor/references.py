"""Finds the claims, Secrets and ConfigMaps that a run names, and checks the latter two. No value is ever shown."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from kubectl_nrl.doctor.cluster_view import ClusterView
from kubectl_nrl.doctor.finding import Check, Finding, Verdict, suggest_name
from nrl_api.schema import object_stores
from nrl_api.spec.root import Spec
from nrl_operator.manifests.inputs import Site

ReferenceKind = Literal["claim", "Secret", "ConfigMap"]
# The spec has these fields in the same forms as a pod does.
_KIND_BY_FIELD: dict[str, ReferenceKind] = {
    "persistentVolumeClaim": "claim",
    **dict.fromkeys(("secret", "secretRef", "secretKeyRef", "imagePullSecrets"), "Secret"),
    **dict.fromkeys(("configMap", "configMapRef", "configMapKeyRef"), "ConfigMap"),
}


@dataclass(frozen=True)
class ObjectReference:
    """A field that names an object of the namespace, with the keys that the object must have."""

    field: str
    kind: ReferenceKind
    name: str
    keys: tuple[str, ...] = ()
    optional: bool = False
    alternative_keys: tuple[tuple[str, ...], ...] = ()  # Any of these sets would do in place of `keys`.


def find_references(spec: Spec, site: Site) -> list[ObjectReference]:
    """Returns the references of the run's spec, followed by those that the chart and the profile add to its pods."""
    return [*_spec_references(spec), *_site_references(spec, site)]


def _spec_references(spec: Spec) -> Iterator[ObjectReference]:
    storage = spec.storage
    if storage and storage.claim_name:
        yield ObjectReference("spec.storage.claimName", "claim", storage.claim_name)
    if storage and storage.uri and storage.secret_name:
        key_sets = object_stores.store_of(storage.uri).secret_keys
        yield ObjectReference(
            "spec.storage.secretName", "Secret", storage.secret_name, key_sets[0], alternative_keys=key_sets[1:]
        )
    git = spec.code and spec.code.git
    if git and git.secret_name:
        yield ObjectReference("spec.code.git.secretName", "Secret", git.secret_name, ("username", "password"))
    document = spec.document()
    for field in ("env", "envFrom", "mounts", "cluster", "services", "sandbox"):
        yield from _references_within(document.get(field), f"spec.{field}")


def _site_references(spec: Spec, site: Site) -> Iterator[ObjectReference]:
    yield from _references_within(site.pod_template, "the chart's runs.podTemplate")
    profile = site.profile
    profile_fields = ["env", "podTemplate"]
    if spec.cluster.gpus:
        profile_fields.append("gpuPods")
    for field in profile_fields:
        yield from _references_within(profile.document().get(field), f"the profile's {field}")
    if cache := profile.model_cache:
        yield ObjectReference("the profile's modelCache", "claim", cache.claim_name)
    if bundle := profile.ca_bundle:
        yield ObjectReference("the profile's caBundle", "ConfigMap", bundle.config_map, (bundle.key,))
    for name in site.image_pull_secrets:
        yield ObjectReference("the chart's images.pullSecrets", "Secret", name, optional=True)
    for name in profile.image_pull_secrets or ():
        yield ObjectReference("the profile's imagePullSecrets", "Secret", name, optional=True)


def _references_within(value: object, path: str, field: str = "") -> Iterator[ObjectReference]:
    """Searches JSON for references. `field` is the key that `value`, or the list that holds it, stands under."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _references_within(item, f"{path}[{index}]", field)
    elif isinstance(value, dict) and field in _KIND_BY_FIELD:
        name = value.get("name") or value.get("secretName") or value.get("claimName")
        # The kubelet still tries a pull if its Secret is missing.
        optional = bool(value.get("optional")) or field == "imagePullSecrets"
        if isinstance(name, str):
            yield ObjectReference(path, _KIND_BY_FIELD[field], name, _selected_keys(value), optional)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _references_within(item, f"{path}.{key}", key)


def _selected_keys(source: dict[str, Any]) -> tuple[str, ...]:
    """Returns the keys that a source picks: its own `key`, or those of a volume's `items`."""
    selectors = [source]
    if isinstance(source.get("items"), list):
        selectors += source["items"]
    return tuple(str(selector["key"]) for selector in selectors if isinstance(selector, dict) and "key" in selector)


def check_secrets_and_config_maps(cluster: ClusterView, references: Sequence[ObjectReference]) -> Iterator[Finding]:
    """Checks that each Secret and ConfigMap exists, and has the keys that are read from it."""
    uses_by_object: dict[tuple[ReferenceKind, str], list[ObjectReference]] = {}
    for reference in references:
        if reference.kind != "claim":
            uses_by_object.setdefault((reference.kind, reference.name), []).append(reference)

    for (kind, name), uses in uses_by_object.items():
        resource = f"{kind.lower()}s"
        fields = ", ".join(use.field for use in uses)
        stored = cluster.get(resource, name)
        if stored is None:
            yield Check.CONFIG.unknown(f"{fields}: whether there is a {kind} {name}: you may not read it")
        elif not stored:
            yield Check.CONFIG.finding(
                Verdict.WARNING if all(use.optional for use in uses) else Verdict.PROBLEM,
                f"{fields}: there is no {kind} {name} in {cluster.namespace}",
                suggest_name(name, cluster.items_by_name(resource) or (), "create it"),
            )
        else:
            stored_keys = {*stored.get("data", ()), *stored.get("binaryData", ())}
            findings = [finding for use in uses for finding in _missing_keys(use, stored_keys)]
            yield from findings or [Check.CONFIG.ok(f"{fields}: the {kind} {name} is there")]


def _missing_keys(reference: ObjectReference, stored_keys: set[str]) -> Iterator[Finding]:
    if any(stored_keys.issuperset(keys) for keys in reference.alternative_keys):
        return
    for key in reference.keys:
        if key not in stored_keys:
            yield Check.CONFIG.finding(
                Verdict.WARNING if reference.optional else Verdict.PROBLEM,
                f"{reference.field}: the {reference.kind} {reference.name} has no key {key}",
                suggest_name(key, stored_keys, "add it"),
            )
