"""Handles the relative paths and the code of the bases that a manifest extends.

A run has one folder, that of the launched manifest, and that alone is its project. So a base's paths are rewritten to
start from there, and code that lies beside a base is refused.
"""

# ruff: noqa: PTH110, PTH113 - unlike the methods of Path, these never raise
import glob
import os
import re
from dataclasses import replace
from os.path import exists, isfile
from pathlib import Path

from kubectl_nrl.manifest.document import FieldPath, ManifestNode
from nrl_api.errors import UserError, one_line
from nrl_api.schema.openapi import dotted
from nrl_api.schema.string_types import RUN_NAME
from nrl_api.spec.data import BUILTIN
from nrl_api.spec.root import Spec
from nrl_api.spec.training import NO_TEMPLATE
from nrl_api.storage import data_paths

# The fields under `spec` that may hold a path.
_ANY_INDEX = "*"
_DATA_SETS: tuple[FieldPath, ...] = (
    ("data", "train", "path"),
    ("data", "warmUp", "path"),
    ("data", "expert", "path"),
    ("data", "mixture", _ANY_INDEX, "path"),
    ("data", "eval", _ANY_INDEX, "path"),
)
_MODELS: tuple[FieldPath, ...] = (
    ("model", "name"),
    ("model", "tokenizer"),
    ("algorithm", "critic", "model"),
    ("auxiliaryModels", _ANY_INDEX, "model"),
)
_SOURCE_RUN: FieldPath = ("model", "fromRun", "name")
_FOLDERS: tuple[FieldPath, ...] = (
    _SOURCE_RUN,
    ("resumeFrom", "path"),
    ("evaluation", "run"),
    ("code", "libraries", _ANY_INDEX),
)
_CHAT_TEMPLATE: FieldPath = ("model", "chatTemplate")
_BUFFER: FieldPath = ("buffer", "path")


def rebase(root: ManifestNode, folder: Path) -> ManifestNode:
    """Rewrites the relative paths of bases to start from `folder`."""
    for kind in (*_DATA_SETS, *_MODELS, *_FOLDERS, _CHAT_TEMPLATE, _BUFFER):
        for field in _expand_indexes(root, ("spec", *kind)):
            if path := _rebased_path(root, field, kind, folder):
                root = root.put(field, replace(root.at(*field), value=path))
    return root


def _rebased_path(root: ManifestNode, field: FieldPath, kind: FieldPath, folder: Path) -> str | None:
    """Returns the field's path as seen from `folder`, or None if it stays as it is written."""
    node = root.at(*field)
    path = node.value
    base_folder = node.origin.folder
    if not base_folder or base_folder.samefile(folder) or not _is_relative(path):
        return None
    if kind in _DATA_SETS and root.at(*field[:-1], "rows").value:  # The path names a function.
        return None
    if kind == _CHAT_TEMPLATE and path == NO_TEMPLATE:
        return None
    if kind == _SOURCE_RUN and re.fullmatch(RUN_NAME, path):
        return None
    start, pattern = data_paths.split(path) if kind in _DATA_SETS else (path, "")
    # A buffer need not exist, since the run makes it.
    if kind != _BUFFER and not data_paths.exists(base_folder / start, pattern):
        if data_paths.exists(folder / start, pattern):
            raise UserError(
                one_line(
                    f"{node.origin.where}: {dotted(field)}: {path} is not in this base's folder; "
                    f"to use {folder / path}, name it in the manifest that you launch"
                )
            )
        may_be_hub_id = kind not in _FOLDERS and data_paths.may_be_an_id(path)
        if may_be_hub_id or _project_is_elsewhere(root):
            return None
    rebased = _relative_path(base_folder, start, folder)
    if pattern:
        if not exists(base_folder / path):
            rebased = glob.escape(rebased)  # The name of the base's folder is no pattern.
        rebased = f"{rebased}/{pattern}"
    return rebased if rebased.startswith(".") else f"./{rebased}"


def unreachable_code_errors(root: ManifestNode, spec: Spec, folder: Path, bases: list[Path]) -> list[str]:
    """Returns an error for each function or program that lies beside a base, where a pod would not find it."""
    if _project_is_elsewhere(root):
        return []
    errors = []
    libraries = [folder / library for library in (spec.code and spec.code.libraries) or ()]
    import_roots = [folder, *libraries, *(library / "src" for library in libraries)]
    for dotted_field, function in spec.functions.items():
        module = function.partition(":")[0]
        base_folders = [base.parent for base in bases if _has_module(base.parent, module)]
        if base_folders and not any(_has_module(import_root, module) for import_root in import_roots):
            keys = [int(key) if key.isdigit() else key for key in re.findall(r"\w+", dotted_field)]
            field: FieldPath = ("spec", *keys)
            library = _relative_path(base_folders[0], ".", folder)
            errors.append(
                f"{root.at(*field).origin.where}: {dotted(field)}: the module {module} is beside a base, but the "
                f"project is {folder}; move it there, or add {library} to spec.code.libraries"
            )
    for index, argument in enumerate(spec.entrypoint or ()):
        field = ("spec", "entrypoint", index)
        origin = root.at(*field).origin
        if origin.folder and isfile(origin.folder / argument) and not exists(folder / argument):
            errors.append(
                f"{origin.where}: {dotted(field)}: {argument} is beside this base, but the project is {folder}; "
                "move it there, or launch a manifest in the base's folder"
            )
    return errors


def _expand_indexes(root: ManifestNode, template: FieldPath) -> list[FieldPath]:
    """Returns `template` with its `_ANY_INDEX`, if it has one, replaced by each index of the list there."""
    if _ANY_INDEX not in template:
        return [template]
    position = template.index(_ANY_INDEX)
    items = root.at(*template[:position]).value
    if not isinstance(items, list):
        return []
    return [(*template[:position], index, *template[position + 1 :]) for index in range(len(items))]


def _is_relative(path: object) -> bool:
    return isinstance(path, str) and bool(path) and "://" not in path and not path.startswith(("/", "~", BUILTIN))


def _project_is_elsewhere(root: ManifestNode) -> bool:
    """Whether the code comes from git, the image or an earlier snapshot, and not from this machine."""
    return any(root.at("spec", "code", field).value for field in ("git", "path", "snapshot"))


def _relative_path(base_folder: Path, path: str, folder: Path) -> str:
    # Links are resolved first, since `..` does not lead back through one.
    return os.path.relpath(base_folder.resolve() / path, folder.resolve())


def _has_module(folder: Path, module: str) -> bool:
    stem = module.replace(".", "/")
    return isfile(folder / f"{stem}.py") or isfile(folder / f"{stem}/__init__.py")
