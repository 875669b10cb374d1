"""Follows `extends`, and lays each manifest over its base."""

import os
from dataclasses import replace
from difflib import get_close_matches
from functools import reduce
from pathlib import Path
from typing import Any

from kubectl_nrl.manifest import reading
from kubectl_nrl.manifest.document import FieldPath, ManifestNode, overlay
from nrl_api.errors import UserError, one_line
from nrl_api.schema.openapi import dotted
from nrl_operator.manifests.merge import merge

MAX_BASES = 8
_KEY = "extends"
_KEYED_LISTS: dict[FieldPath, str] = {("spec", "env"): "name", ("spec", "mounts"): "mountPath"}
_NULL = object()


def read(file: Path | None, data: bytes | None = None) -> tuple[ManifestNode, list[Path]]:
    """The whole manifest, and the files of its bases, the nearest first. `data` stands for the file's contents."""
    files = [file]
    layers: list[ManifestNode] = []
    while True:
        layer = reading.read(files[-1], data=None if layers else data)
        _refuse_near_misses(layer)
        layers.append(replace(layer, value={key: item for key, item in layer.value.items() if key != _KEY}))
        if layer.at(_KEY).value is None:
            return reduce(_extend, reversed(layers)), [base for base in files[1:] if base]
        files.append(_base(layer.at(_KEY), files))


def _refuse_near_misses(layer: ManifestNode) -> None:
    """Or the user would hear only of all that the base should have given."""
    mistyped = [(key,) for key in layer.value if key != _KEY and get_close_matches(key.lower(), [_KEY], cutoff=0.8)]
    for place in (*mistyped, ("spec", _KEY), ("metadata", _KEY)):
        if (found := layer.at(*place)).value is not None:
            raise UserError(f"{found.origin.where}: {dotted(place)}: unknown field; write {_KEY}, at the top level")


def _base(named: ManifestNode, files: list[Path | None]) -> Path:
    where = f"{named.origin.where}: {_KEY}"
    if not isinstance(named.value, str) or not named.value or "://" in named.value or "\0" in named.value:
        raise UserError(f"{where}: must be the path of one file on this machine, which may extend another")
    base = (files[-1].parent if files[-1] else Path()) / os.path.expanduser(named.value)  # noqa: PTH111 - this never raises
    if not os.path.isfile(base):  # noqa: PTH113 - this never raises
        raise UserError(one_line(f"{where}: there is no file {base}; the path starts at the folder of this file"))
    if any(file and file.exists() and base.samefile(file) for file in files):
        circle = " extends ".join(os.path.normpath(file) for file in (*files, base) if file)
        raise UserError(one_line(f"{where}: goes in a circle: {circle}"))
    if len(files) > MAX_BASES:
        raise UserError(f"{where}: a chain may have at most {MAX_BASES} bases; merge some of them")
    return base


def _extend(base: ManifestNode, child: ManifestNode, place: FieldPath = ()) -> ManifestNode:
    if base.value is None:
        return child
    if child.value is None and child.origin.blank:
        # To YAML it is a null, but it is also what remains of a section whose lines are commented out.
        raise UserError(
            f"{child.origin.where}: {dotted(place)}: is empty; "
            f"write null to remove what {base.origin.where} gives, or delete the line to keep it"
        )
    if isinstance(base.value, dict) and isinstance(child.value, dict):
        fields = {key: _extend(base.at(key), item, (*place, key)) for key, item in child.value.items()}
        return replace(child, value=overlay(base.value, fields, place))
    if isinstance(base.value, list) and isinstance(child.value, list):
        if place in _KEYED_LISTS:
            return replace(child, value=_by_key(base.value, child.value, _KEYED_LISTS[place]))
        if "podTemplate" in place:
            return ManifestNode.of(_pod_list(base.plain(), child.plain(), str(place[-1])), lambda _: child.origin)
    return child


def _by_key(old: list[ManifestNode], new: list[ManifestNode], key: str) -> list[ManifestNode]:
    """A new item takes the place of the old one, whole. A key that one file repeats stays so, to be refused."""
    slots = {item.at(key).value: index for index, item in enumerate(old) if isinstance(item.at(key).value, str)}
    items: dict[int, ManifestNode | None] = dict(enumerate(old))
    for item in new:
        name = item.at(key).value
        if isinstance(name, str) and name in slots:
            rest = [field.value for other, field in item.value.items() if other != key]
            items[slots.pop(name)] = None if rest and all(value is None for value in rest) else item
        else:
            items[len(items)] = item
    return [item for item in items.values() if item]


def _pod_list(old: list[Any], new: list[Any], field: str) -> Any:
    """As the operator merges, but a null with nothing to remove here stays, for the operator's own pod."""
    return _settle_nulls(merge({field: old}, {field: _hide_nulls(new)})[field], old)


def _hide_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _NULL if item is None else _hide_nulls(item) for key, item in value.items()}
    return [_hide_nulls(item) for item in value] if isinstance(value, list) else value


def _settle_nulls(merged: Any, old: Any) -> Any:
    """Merging keeps the old items of a list in their places."""
    if isinstance(merged, dict):
        fields = old if isinstance(old, dict) else {}
        kept = (key for key, item in merged.items() if item is not _NULL or fields.get(key) is None)
        return {key: _settle_nulls(merged[key], fields.get(key)) for key in kept}
    if isinstance(merged, list):
        items = dict(enumerate(old)) if isinstance(old, list) else {}
        return [_settle_nulls(item, items.get(index)) for index, item in enumerate(merged)]
    return None if merged is _NULL else merged
