"""Keeps a snapshot of a local run's code in its run directory.

Code and small settings files are copied, and the project's other files are linked. Models and data stay where they are.
"""

import filecmp
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

from kubectl_nrl.launch.local_paths import LocalPaths, local_path, weights_and_buffers
from kubectl_nrl.launch.project import LISTING
from kubectl_nrl.launch.snapshot import code_files
from kubectl_nrl.manifest.loading import Manifest
from kubectl_nrl.output import terminal
from nrl_api.errors import UserError
from nrl_api.schema.base import Json
from nrl_api.spec.root import Spec
from nrl_api.storage import fs
from nrl_api.storage.code_folder import LIBRARIES
from nrl_api.storage.ownership import ForeignFileError
from nrl_api.storage.run_directory import RunDirectory

_CODE_SUFFIXES = (".py", ".sh")
_SETTINGS_SUFFIXES = (".yaml", ".yml", ".toml", ".json", ".cfg", ".ini", ".txt", ".md", ".jinja", ".j2")
_MAX_SETTINGS_BYTES = 2**20
_FIELDS_THAT_NAME_CODE = ("rewards", "code", "entrypoint")


def update(manifest: Manifest, directory: RunDirectory, *, new_code: bool, keep_code: bool = False) -> None:
    """Takes the snapshot. A run that resumes keeps its own, unless `new_code` or its manifest now names other code.

    With `keep_code`, it keeps its own whatever the manifest names.
    """
    spec = manifest.run.spec
    record = directory.record()
    local_paths = LocalPaths.of(manifest)
    excluded = _paths_used_in_place(manifest, local_paths, directory)
    listing = directory.code / LISTING
    fs.clear_temporary_files(directory.code, LISTING)
    if fs.names(directory.code) and not listing.exists():
        raise UserError(f"{directory.code} holds files that no run wrote; choose an empty or a new folder")
    keeps_code = record and _names_the_same_code(spec, record.spec) and not new_code and _has_checkpoint(directory)
    files = code_files(manifest, local_paths, excluded=excluded, is_copied=_is_copied)
    if keeps_code or keep_code:
        if edited := _first_edited(files, directory.code):
            terminal.note(f"note: {edited} has changed, but a resumed run keeps its code; --new-code takes the edits")
        return
    old_names = set(json.loads(listing.read_bytes())) if listing.exists() else set()
    _refuse_to_overwrite(directory.code, files.keys() - old_names, old_names)
    fs.remove_files(directory.code, old_names)
    _remove_empty_folders(directory.code / LIBRARIES)
    if files or spec.code or listing.exists():
        fs.replace(listing, json.dumps(list(files)).encode())
    for name, path in files.items():
        _copy_or_link(path, directory.code / name)


def first_edited_file(manifest: Manifest, directory: RunDirectory) -> Path | None:
    """Returns a file of the manifest's code that differs from the run's copy, if there is one."""
    local_paths = LocalPaths.of(manifest)
    excluded = _paths_used_in_place(manifest, local_paths, directory)
    return _first_edited(code_files(manifest, local_paths, excluded=excluded, is_copied=_is_copied), directory.code)


def _paths_used_in_place(manifest: Manifest, local_paths: LocalPaths, directory: RunDirectory) -> list[Path]:
    """Returns the run directory, the weights and the data, which stay out of the snapshot."""
    paths = [directory.path]
    for name in weights_and_buffers(manifest.run.spec).values():
        if path := local_path(manifest, name):
            paths.append(path)
    for data in local_paths.data.values():
        paths += data.files().values() if data.pattern else [data.base]
    # A folder of data may hold its rewards too.
    modules = [module.resolve() for module in local_paths.modules]
    return [path for path in paths if not any(module.is_relative_to(path.resolve()) for module in modules)]


def _refuse_to_overwrite(code_folder: Path, new_names: set[str], old_names: set[str]) -> None:
    """Refuses to put a new file where another is. A user's program runs in this folder, and may have written to it."""
    for name in new_names:
        target = code_folder / name
        is_behind_old_link = any(str(parent) in old_names for parent in Path(name).parents)
        if (target.is_symlink() or target.is_file()) and not is_behind_old_link:
            raise UserError(str(ForeignFileError(target)))


def _copy_or_link(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_symlink():
        target.symlink_to(os.path.relpath(os.path.realpath(source), source.parent))
    elif _is_copied(source):
        shutil.copy(source, target)
    else:
        target.symlink_to(source)


def _remove_empty_folders(root: Path) -> None:
    """Removes the folders that are empty but for Python's bytecode, since a renamed library must leave none."""
    for parent, _, file_names in os.walk(root, topdown=False):
        folder = Path(parent)
        if folder.name == "__pycache__":
            fs.remove_files(folder, [name for name in file_names if name.endswith(".pyc")])
        with suppress(OSError):
            folder.rmdir()


def _names_the_same_code(spec: Spec, recorded_spec: Json) -> bool:
    document = spec.document()
    if any(recorded_spec.get(field) != document.get(field) for field in _FIELDS_THAT_NAME_CODE):
        return False
    recorded_json = json.dumps(recorded_spec)
    return all(json.dumps(function) in recorded_json for function in spec.functions.values())


def _has_checkpoint(directory: RunDirectory) -> bool:
    return bool(fs.names(directory.checkpoints.path)) or directory.reported_checkpoints.exists()


def _is_copied(file: Path) -> bool:
    if file.suffix in _SETTINGS_SUFFIXES:
        return file.stat().st_size <= _MAX_SETTINGS_BYTES
    return file.suffix in _CODE_SUFFIXES


def _first_edited(files: dict[str, Path], code_folder: Path) -> Path | None:
    for name, path in files.items():
        copy = code_folder / name
        if path.suffix in _CODE_SUFFIXES and copy.is_file() and not filecmp.cmp(path, copy, shallow=False):
            return path
    return None
