"""Merges pod templates as a strategic merge patch would."""

from typing import Any

from nrl_api.schema.base import Json

# The lists whose items are merged, each with the field that identifies an item. Any other list is replaced.
_KEYS = {
    **dict.fromkeys(("containers", "initContainers", "env", "volumes", "imagePullSecrets", "resourceClaims"), "name"),
    "volumeMounts": "mountPath",
    "ports": "containerPort",
    "hostAliases": "ip",
}
# A variable has a value or a source, and a volume has one source, so a new item takes the old one's place.
_WHOLE_ITEMS = ("env", "volumes")


def merge(base: Json, patch: Json) -> Json:
    """A null in `patch` removes its key. Changes neither argument."""
    merged = dict(base)
    for field, value in patch.items():
        old = base.get(field)
        if value is None:
            merged.pop(field, None)
        elif isinstance(value, dict):
            merged[field] = merge(old if isinstance(old, dict) else {}, value)
        elif field in _KEYS and _keyed(old, _KEYS[field]) and _keyed(value, _KEYS[field]):
            items = {item[_KEYS[field]]: item for item in base[field]}
            for item in value:
                key = item[_KEYS[field]]
                items[key] = merge({} if field in _WHOLE_ITEMS else items.get(key, {}), item)
            merged[field] = list(items.values())
        else:
            merged[field] = value
    return merged


def layer(base: Json, template: Json) -> Json:
    """As `merge`, but the tolerations of both count."""
    lists = [each.get("spec", {}).get("tolerations") for each in (base, template)]
    both = {"spec": {"tolerations": [*lists[0], *lists[1]]}} if all(isinstance(each, list) for each in lists) else {}
    return merge(merge(base, template), both)


def _keyed(items: Any, key: str) -> bool:
    """A list that is not is passed on as it is, for the API server to refuse by name."""
    return isinstance(items, list) and all(isinstance(i, dict) and isinstance(i.get(key), str | int) for i in items)
