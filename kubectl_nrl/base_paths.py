"""What lies beside a base. A run has one folder, that of the launched manifest, and that alone is its project."""

# ruff: noqa: PTH110, PTH113 - unlike the methods of Path, these never raise
import os
from dataclasses import replace
from os.path import exists, isfile
from pathlib import Path

from kubectl_nrl.draft import Draft, Place
from nrl_api.data import BUILTIN, JSONL_SUFFIXES
from nrl_api.errors import UserError, one_line
from nrl_api.schema import dotted
from nrl_api.spec import Spec

_MAY_BE_ON_THE_HUB: tuple[Place, ...] = (("spec", "model", "name"), ("spec", "data", "train", "path"))
_LIBRARIES = ("spec", "code", "libraries")


def rebase(draft: Draft, folder: Path) -> Draft:
    """Rewrites the relative paths of bases to start from `folder`."""
    libraries = draft.at(*_LIBRARIES).value
    places = [*_MAY_BE_ON_THE_HUB, ("spec", "resumeFrom", "path")]
    places += [(*_LIBRARIES, index) for index in range(len(libraries) if isinstance(libraries, list) else 0)]
    for place in places:
        found = draft.at(*place)
        path, home = found.value, found.origin.folder
        if not home or home.samefile(folder) or not _is_relative(path):
            continue
        if not exists(home / path):
            if exists(folder / path):
                raise UserError(
                    one_line(
                        f"{found.origin.where}: {dotted(place)}: {path} is not in this base's folder; "
                        f"to use {folder / path}, name it in the manifest that you launch"
                    )
                )
            may_be_an_id = place in _MAY_BE_ON_THE_HUB and not (path.startswith(".") or path.endswith(JSONL_SUFFIXES))
            if may_be_an_id or _project_is_elsewhere(draft):
                continue
        moved = _relative(home, path, folder)
        draft = draft.put(place, replace(found, value=moved if moved.startswith(".") else f"./{moved}"))
    return draft


def stranded_code(draft: Draft, spec: Spec, folder: Path, bases: list[Path]) -> list[str]:
    """Rewards and programs that a pod would look for in vain."""
    if _project_is_elsewhere(draft):
        return []
    problems = []
    libraries = [folder / library for library in (spec.code and spec.code.libraries) or ()]
    searched = [folder, *libraries, *(library / "src" for library in libraries)]
    for index, reward in enumerate(spec.rewards or ()):
        module, colon, _ = reward.name.partition(":")
        homes = [base.parent for base in bases if colon and _holds(base.parent, module)]
        if homes and not any(_holds(each, module) for each in searched):
            place: Place = ("spec", "rewards", index, "name")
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


def _is_relative(path: object) -> bool:
    return isinstance(path, str) and bool(path) and "://" not in path and not path.startswith(("/", "~", BUILTIN))


def _project_is_elsewhere(draft: Draft) -> bool:
    return any(draft.at("spec", "code", field).value for field in ("git", "path", "snapshot"))


def _relative(home: Path, path: str, folder: Path) -> str:
    """Between the real folders, since `..` does not lead back through a link."""
    return os.path.relpath(home.resolve() / path, folder.resolve())


def _holds(folder: Path, module: str) -> bool:
    return any(isfile(folder / (module.replace(".", "/") + end)) for end in (".py", "/__init__.py"))
