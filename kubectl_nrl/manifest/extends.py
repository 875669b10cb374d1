"""Follows `extends`, and merges each manifest over its base.

Mappings merge key by key, and a null removes a key. A list replaces the base's, except for `env` and `mounts`, which
merge by key, and the lists of a pod template, which merge as the operator merges them.
"""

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
_EXTENDS = "extends"
_MERGE_KEYS: dict[FieldPath, str] = {("spec", "env"): "name", ("spec", "mounts"): "mountPath"}
_NULL_PLACEHOLDER = object()


def read(file: Path | None, data: bytes | None = None) -> tuple[ManifestNode, list[Path]]:
    """Returns the merged manifest, and its bases' files, the nearest first. `data` stands for the file's contents."""
    files = [file]
    layers: list[ManifestNode] = []
    while True:
        layer = reading.read(files[-1], data=None if layers else data)
        _refuse_mistyped_extends(layer)
        fields = {key: node for key, node in layer.value.items() if key != _EXTENDS}
        layers.append(replace(layer, value=fields))
        if layer.at(_EXTENDS).value is None:
            break
        files.append(_find_base(layer.at(_EXTENDS), files))
    merged = reduce(_merge, reversed(layers))
    return merged, [base for base in files[1:] if base]


def _refuse_mistyped_extends(layer: ManifestNode) -> None:
    """Refuses a misspelt or misplaced `extends`. The user would else hear only of all that the base should give."""
    misspelt = [
        (key,) for key in layer.value if key != _EXTENDS and get_close_matches(key.lower(), [_EXTENDS], cutoff=0.8)
    ]
    for path in (*misspelt, ("spec", _EXTENDS), ("metadata", _EXTENDS)):
        node = layer.at(*path)
        if node.value is not None:
            raise UserError(f"{node.origin.where}: {dotted(path)}: unknown field; write {_EXTENDS}, at the top level")


def _find_base(extends: ManifestNode, files: list[Path | None]) -> Path:
    """Returns the file that `extends` names. `files` is the chain so far, in which None is standard input."""
    where = f"{extends.origin.where}: {_EXTENDS}"
    path = extends.value
    if not isinstance(path, str) or not path or "://" in path or "\0" in path:
        raise UserError(f"{where}: must be the path of one file on this machine, which may extend another")
    folder = files[-1].parent if files[-1] else Path()
    base = folder / os.path.expanduser(path)  # noqa: PTH111 - this never raises
    if not os.path.isfile(base):  # noqa: PTH113 - this never raises
        raise UserError(one_line(f"{where}: there is no file {base}; the path starts at the folder of this file"))
    if any(file and file.exists() and base.samefile(file) for file in files):
        circle = " extends ".join(os.path.normpath(file) for file in (*files, base) if file)
        raise UserError(one_line(f"{where}: goes in a circle: {circle}"))
    if len(files) > MAX_BASES:
        raise UserError(f"{where}: a chain may have at most {MAX_BASES} bases; merge some of them")
    return base


def _merge(base: ManifestNode, child: ManifestNode, path: FieldPath = ()) -> ManifestNode:
    if base.value is None:
        return child
    if child.value is None and child.origin.is_bare_key:
        # To YAML it is a null, but it is also what remains of a section whose lines are commented out.
        raise UserError(
            f"{child.origin.where}: {dotted(path)}: is empty; "
            f"write null to remove what {base.origin.where} gives, or delete the line to keep it"
        )
    if isinstance(base.value, dict) and isinstance(child.value, dict):
        fields = {key: _merge(base.at(key), node, (*path, key)) for key, node in child.value.items()}
        return replace(child, value=overlay(base.value, fields, path))
    if isinstance(base.value, list) and isinstance(child.value, list):
        if path in _MERGE_KEYS:
            return replace(child, value=_merge_by_key(base.value, child.value, _MERGE_KEYS[path]))
        if "podTemplate" in path:
            merged = _merge_pod_template_list(base.plain(), child.plain(), str(path[-1]))
            return ManifestNode.of(merged, lambda _: child.origin)
    return child


def _merge_by_key(old: list[ManifestNode], new: list[ManifestNode], key: str) -> list[ManifestNode]:
    """Lets each new item replace the whole old item with its key, or remove it if its other fields are all null.

    A key that one file repeats stays repeated, for validation to refuse.
    """
    old_indexes = {item.at(key).value: index for index, item in enumerate(old) if isinstance(item.at(key).value, str)}
    merged: list[ManifestNode | None] = list(old)
    for item in new:
        name = item.at(key).value
        if isinstance(name, str) and name in old_indexes:
            other_values = [node.value for field, node in item.value.items() if field != key]
            removes = other_values and all(value is None for value in other_values)
            merged[old_indexes.pop(name)] = None if removes else item
        else:
            merged.append(item)
    return [item for item in merged if item]


def _merge_pod_template_list(old: list[Any], new: list[Any], field: str) -> Any:
    """Merges as the operator does, but keeps a null that has nothing to remove here, for the operator's own pod."""
    merged = merge({field: old}, {field: _hide_nulls(new)})[field]
    return _resolve_nulls(merged, old)


def _hide_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _NULL_PLACEHOLDER if item is None else _hide_nulls(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_hide_nulls(item) for item in value]
    return value


def _resolve_nulls(merged: Any, old: Any) -> Any:
    """Drops each hidden null that removes a value of `old`, and turns the rest back into nulls."""
    if isinstance(merged, dict):
        old_fields = old if isinstance(old, dict) else {}
        return {
            key: _resolve_nulls(item, old_fields.get(key))
            for key, item in merged.items()
            if item is not _NULL_PLACEHOLDER or old_fields.get(key) is None
        }
    if isinstance(merged, list):
        # Merging keeps the old items of a list at their indexes.
        old_items = dict(enumerate(old)) if isinstance(old, list) else {}
        return [_resolve_nulls(item, old_items.get(index)) for index, item in enumerate(merged)]
    return None if merged is _NULL_PLACEHOLDER else merged
