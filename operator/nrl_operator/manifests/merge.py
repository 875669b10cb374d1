"""Merges pod templates as a strategic merge patch would."""

from typing import Any

from nrl_api.schema.base import Json

# The lists whose items are merged, each with the field that identifies an item. Any other list is replaced.
_MERGE_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "resourceClaims": "name",
    "volumeMounts": "mountPath",
    "ports": "containerPort",
    "hostAliases": "ip",
}
# A variable has a value or a source, and a volume has one source, so a new item takes the old one's place.
_LISTS_WITH_ATOMIC_ITEMS = ("env", "volumes")


def merge(base: Json, patch: Json) -> Json:
    """Returns `base` with `patch` applied, and changes neither. A null in `patch` removes its key."""
    merged = dict(base)
    for field, value in patch.items():
        old = base.get(field)
        if value is None:
            merged.pop(field, None)
        elif isinstance(value, dict):
            merged[field] = merge(old if isinstance(old, dict) else {}, value)
        elif _is_mergeable_list(field, old) and _is_mergeable_list(field, value):
            merged[field] = _merge_list(field, base[field], value)
        else:
            merged[field] = value
    return merged


def layer(base: Json, template: Json) -> Json:
    """Merges two pod templates as `merge` does, but keeps the tolerations of both."""
    merged = merge(base, template)
    base_tolerations = base.get("spec", {}).get("tolerations")
    new_tolerations = template.get("spec", {}).get("tolerations")
    if isinstance(base_tolerations, list) and isinstance(new_tolerations, list):
        return merge(merged, {"spec": {"tolerations": base_tolerations + new_tolerations}})
    return merged


def without_nulls(document: Json) -> Json:
    return merge({}, document)


def _merge_list(field: str, base: list[Json], patch: list[Json]) -> list[Json]:
    merge_key = _MERGE_KEYS[field]
    items = {item[merge_key]: item for item in base}
    for item in patch:
        old_item = {} if field in _LISTS_WITH_ATOMIC_ITEMS else items.get(item[merge_key], {})
        items[item[merge_key]] = merge(old_item, item)
    return list(items.values())


def _is_mergeable_list(field: str, items: Any) -> bool:
    """Whether each item has its merge key. Any other list is passed on as it is, for the API server to refuse."""
    if field not in _MERGE_KEYS or not isinstance(items, list):
        return False
    return all(isinstance(item, dict) and isinstance(item.get(_MERGE_KEYS[field]), str | int) for item in items)
