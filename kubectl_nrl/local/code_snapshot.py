"""Freezes the code of a local run in its run directory. Models and data stay where they are."""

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

_CODE = (".py", ".sh")
_SETTINGS = (".yaml", ".yml", ".toml", ".json", ".cfg", ".ini", ".txt", ".md", ".jinja", ".j2")
_SETTINGS_BYTES = 2**20
_CHOOSING = ("rewards", "code", "entrypoint")


def update(manifest: Manifest, directory: RunDirectory, *, anew: bool) -> None:
    """A run that resumes keeps its code, unless its manifest now names other code."""
    spec = manifest.run.spec
    record = directory.record()
    needs = LocalPaths.of(manifest)
    in_place = [
        directory.path,
        *(found for path in weights_and_buffers(spec).values() if (found := local_path(manifest, path))),
        *(path for data in needs.data.values() for path in (data.files().values() if data.pattern else [data.base])),
    ]
    listing = directory.code / LISTING
    if fs.names(directory.code) and not listing.exists():
        raise UserError(f"{directory.code} holds files that no run wrote; choose an empty or a new folder")
    keeps = record and _names_the_same_code(spec, record.spec) and not anew and _has_saved(directory)
    files = code_files(manifest, needs, without=_besides_code(in_place, needs), counts=_is_copied)
    if keeps:
        _note_edits(files, directory.code)
        return
    # A program runs in this folder, and may have written to it.
    frozen = set(json.loads(listing.read_bytes()) if listing.exists() else ())
    for name in files.keys() - frozen:
        copy = directory.code / name
        is_in_frozen_link = any(str(parent) in frozen for parent in Path(name).parents)
        if (copy.is_symlink() or copy.is_file()) and not is_in_frozen_link:
            raise UserError(str(ForeignFileError(copy)))
    fs.remove_files(directory.code, frozen)
    _remove_empty_folders(directory.code / LIBRARIES)
    if files or spec.code or listing.exists():
        fs.replace(listing, json.dumps(list(files)).encode())
    for name, path in files.items():
        (copy := directory.code / name).parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink():
            copy.symlink_to(os.path.relpath(os.path.realpath(path), path.parent))
        elif _is_copied(path):
            shutil.copy(path, copy)
        else:
            copy.symlink_to(path)


def _remove_empty_folders(root: Path) -> None:
    """Removes those too that hold only Python's bytecode. A library that was renamed must leave no folder."""
    for parent, _, file_names in os.walk(root, topdown=False):
        folder = Path(parent)
        if folder.name == "__pycache__":
            fs.remove_files(folder, [name for name in file_names if name.endswith(".pyc")])
        with suppress(OSError):
            folder.rmdir()


def _names_the_same_code(spec: Spec, recorded: Json) -> bool:
    document = spec.document()
    written = json.dumps(recorded)
    same = all(recorded.get(field) == document.get(field) for field in _CHOOSING)
    return same and all(json.dumps(name) in written for name in spec.functions.values())


def _besides_code(paths: list[Path], needs: LocalPaths) -> list[Path]:
    """A folder of data may hold its rewards too."""
    return [path for path in paths if not any(each.resolve().is_relative_to(path.resolve()) for each in needs.modules)]


def _has_saved(directory: RunDirectory) -> bool:
    return bool(fs.names(directory.checkpoints.path)) or directory.reported_checkpoints.exists()


def _is_copied(file: Path) -> bool:
    return file.suffix in _CODE or (file.suffix in _SETTINGS and file.stat().st_size <= _SETTINGS_BYTES)


def _note_edits(files: dict[str, Path], frozen: Path) -> None:
    for name, path in files.items():
        copy = frozen / name
        if path.suffix in _CODE and copy.is_file() and not filecmp.cmp(path, copy, shallow=False):
            terminal.note(f"note: {path} has changed, but a resumed run keeps its code; --new-code takes the edits")
            return
