"""What lies beside a base. A run has one folder, that of the launched manifest, and that alone is its project."""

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
from nrl_api.spec.data import BUILTIN
from nrl_api.spec.root import Spec
from nrl_api.spec.training import NO_TEMPLATE
from nrl_api.storage import data_paths

_EACH = "*"  # Of a list.
_DATA_SETS: tuple[FieldPath, ...] = (
    *(("data", field, "path") for field in ("train", "warmUp", "expert")),
    *(("data", field, _EACH, "path") for field in ("mixture", "eval")),
)
_MODELS: tuple[FieldPath, ...] = (
    ("model", "name"),
    ("algorithm", "critic", "model"),
    ("auxiliaryModels", _EACH, "model"),
)
_CHAT_TEMPLATE: FieldPath = ("model", "chatTemplate")
_BUFFER: FieldPath = ("buffer", "path")
_FOLDERS: tuple[FieldPath, ...] = (("resumeFrom", "path"), ("evaluation", "run"), ("code", "libraries", _EACH))


def rebase(draft: ManifestNode, folder: Path) -> ManifestNode:
    """Rewrites the relative paths of bases to start from `folder`."""
    kinds = (*_DATA_SETS, *_MODELS, *_FOLDERS, _CHAT_TEMPLATE, _BUFFER)
    places = [(kind, place) for kind in kinds for place in _places(draft, ("spec", *kind))]
    for kind, place in places:
        found = draft.at(*place)
        path = found.value
        home = found.origin.folder
        if not home or home.samefile(folder) or not _is_relative(path):
            continue
        if kind == _CHAT_TEMPLATE and path == NO_TEMPLATE:
            continue
        start, pattern = data_paths.split(path) if kind in _DATA_SETS else (path, "")
        # A buffer is made where it is not yet.
        if kind != _BUFFER and not data_paths.exists(home / start, pattern):
            if data_paths.exists(folder / start, pattern):
                raise UserError(
                    one_line(
                        f"{found.origin.where}: {dotted(place)}: {path} is not in this base's folder; "
                        f"to use {folder / path}, name it in the manifest that you launch"
                    )
                )
            if (kind not in _FOLDERS and data_paths.may_be_an_id(path)) or _project_is_elsewhere(draft):
                continue
        moved = _relative(home, start, folder)
        if pattern:  # The name of the base's folder is no pattern.
            moved = f"{moved if exists(home / path) else glob.escape(moved)}/{pattern}"
        draft = draft.put(place, replace(found, value=moved if moved.startswith(".") else f"./{moved}"))
    return draft


def unreachable_code_errors(draft: ManifestNode, spec: Spec, folder: Path, bases: list[Path]) -> list[str]:
    """Functions and programs that a pod would look for in vain."""
    if _project_is_elsewhere(draft):
        return []
    problems = []
    libraries = [folder / library for library in (spec.code and spec.code.libraries) or ()]
    searched = [folder, *libraries, *(library / "src" for library in libraries)]
    for field, name in spec.functions.items():
        module = name.partition(":")[0]
        homes = [base.parent for base in bases if _holds(base.parent, module)]
        if homes and not any(_holds(each, module) for each in searched):
            place: FieldPath = ("spec", *(int(key) if key.isdigit() else key for key in re.findall(r"\w+", field)))
            problems.append(
                f"{draft.at(*place).origin.where}: {dotted(place)}: the module {module} is beside a base, but the "
                f"project is {folder}; move it there, or add {_relative(homes[0], '.', folder)} to spec.code.libraries"
            )
    for index, argument in enumerate(spec.entrypoint or ()):
        place = ("spec", "entrypoint", index)
        origin = draft.at(*place).origin
        if origin.folder and isfile(origin.folder / argument) and not exists(folder / argument):
            problems.append(
                f"{origin.where}: {dotted(place)}: {argument} is beside this base, but the project is {folder}; "
                "move it there, or launch a manifest in the base's folder"
            )
    return problems


def _places(draft: ManifestNode, kind: FieldPath) -> list[FieldPath]:
    if _EACH not in kind:
        return [kind]
    at = kind.index(_EACH)
    items = draft.at(*kind[:at]).value
    return [(*kind[:at], index, *kind[at + 1 :]) for index in range(len(items) if isinstance(items, list) else 0)]


def _is_relative(path: object) -> bool:
    return isinstance(path, str) and bool(path) and "://" not in path and not path.startswith(("/", "~", BUILTIN))


def _project_is_elsewhere(draft: ManifestNode) -> bool:
    return any(draft.at("spec", "code", field).value for field in ("git", "path", "snapshot"))


def _relative(home: Path, path: str, folder: Path) -> str:
    """Between the real folders, since `..` does not lead back through a link."""
    return os.path.relpath(home.resolve() / path, folder.resolve())


def _holds(folder: Path, module: str) -> bool:
    return any(isfile(folder / (module.replace(".", "/") + end)) for end in (".py", "/__init__.py"))
