"""Packs the code and data that a manifest names on this machine. The same files always give the same bytes."""

import gzip
import hashlib
import io
import json
import os
import tarfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from kubectl_nrl.launch.data_files import DataFiles
from kubectl_nrl.launch.local_paths import LocalPaths
from kubectl_nrl.launch.project import ProjectFiles
from kubectl_nrl.manifest.loading import Manifest
from kubectl_nrl.output import terminal
from nrl_api.errors import UserError
from nrl_api.spec.code import MAX_BYTES
from nrl_api.storage.code_folder import COPIES, LIBRARIES, PROJECT

_LARGEST_FILES_SHOWN = 5


@dataclass(frozen=True)
class SnapshotArchive:
    """A `.tar.gz` on this machine. Its SHA-256 becomes the run's `spec.code.snapshot`."""

    file: Path
    digest: str


def create_archive(manifest: Manifest, file: Path) -> SnapshotArchive | None:
    """Writes the run's snapshot to `file`. Returns None if the run needs nothing from this machine."""
    local_paths = LocalPaths.of(manifest)
    if not (local_paths.uses_project or local_paths.data or local_paths.libraries):
        return None
    data = DataFiles.of(local_paths.data, manifest.folder)
    _check_total_size(set(data.files.values()))
    data.add_images(manifest.folder)
    files = code_files(manifest, local_paths, data_files=data.files.values()) | data.files
    with (
        file.open("wb") as stream,
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=stream, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w|") as archive,
    ):
        first_names: dict[Path, str] = {}
        for name, path in files.items():
            _add_file(archive, name, path, same_as=first_names.get(path))
            first_names.setdefault(path, name)
        if data.copies:
            copies = json.dumps(data.copies).encode()
            entry = tarfile.TarInfo(COPIES)
            entry.size = len(copies)
            archive.addfile(entry, io.BytesIO(copies))
    with file.open("rb") as written:
        return SnapshotArchive(file, hashlib.file_digest(written, "sha256").hexdigest())


def code_files(
    manifest: Manifest,
    local_paths: LocalPaths,
    *,
    excluded: Sequence[Path] = (),
    data_files: Iterable[Path] = (),
    is_copied: Callable[[Path], bool] = lambda _: True,
) -> dict[str, Path]:
    """Returns the files of the project and its libraries, by their names in the snapshot.

    Only the files that `is_copied` accepts are scanned for secrets. They and `data_files` count towards the size limit.
    """
    folders = {PROJECT: manifest.folder} if local_paths.uses_project else {}
    for index, folder in local_paths.libraries.items():
        folders[f"{LIBRARIES}/{index}/{folder.name}"] = folder
    projects = {prefix: ProjectFiles.scan(folder, excluded) for prefix, folder in folders.items()}

    counted = set(data_files)
    for project in projects.values():
        counted.update(file for file in project.files if not file.is_symlink() and is_copied(file))
    _check_total_size(counted)

    files = {}
    for prefix, project in projects.items():
        project.drop_secrets(is_copied)
        for path, reason in project.left_out.items():
            shown_path = path.relative_to(project.root) if prefix == PROJECT else path
            terminal.note(f"note: left out {shown_path}, since {reason}")
        for path in project.files:
            files[f"{prefix}/{path.relative_to(project.root).as_posix()}"] = path
    for module in local_paths.modules:
        if Path(os.path.realpath(module)) not in projects[PROJECT].files:
            raise UserError(
                f"the run needs {module}, which would be left out; see the notes, .gitignore and .nrlignore"
            )
    return files


def _check_total_size(files: set[Path]) -> None:
    sizes = sorted(((file.stat().st_size, file) for file in files), reverse=True)
    total = sum(size for size, _ in sizes)
    if total > MAX_BYTES:
        largest = ", ".join(f"{file} ({size / 1e6:.0f} MB)" for size, file in sizes[:_LARGEST_FILES_SHOWN])
        raise UserError(
            f"the code and data have {total / 1e6:.0f} MB, and launch freezes up to {MAX_BYTES // 10**6}; "
            f"list files in .nrlignore, or put large data on the storage. The largest are {largest}"
        )


def _add_file(archive: tarfile.TarFile, name: str, path: Path, same_as: str | None) -> None:
    """Adds a file without its owner and times. One that the archive has already, `same_as`, becomes a hard link."""
    entry = tarfile.TarInfo(name)
    if path.is_symlink():
        entry.type = tarfile.SYMTYPE
        entry.linkname = os.path.relpath(os.path.realpath(path), path.parent)
        archive.addfile(entry)
    elif same_as:
        entry.type = tarfile.LNKTYPE
        entry.linkname = same_as
        archive.addfile(entry)
    else:
        entry.size = path.stat().st_size
        entry.mode = 0o755 if path.stat().st_mode & 0o100 else 0o644
        with path.open("rb") as stream:
            archive.addfile(entry, stream)
