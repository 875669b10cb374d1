"""Freezes what a manifest names on this machine in one archive. The same files always give the same bytes."""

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

_LISTED = 5


@dataclass(frozen=True)
class SnapshotArchive:
    file: Path
    digest: str


def create_archive(manifest: Manifest, file: Path) -> SnapshotArchive | None:
    """None if the run needs nothing from here."""
    needs = LocalPaths.of(manifest)
    if not (needs.project or needs.data or needs.libraries):
        return None
    data = DataFiles.of(needs.data, manifest.folder)
    _require_small(set(data.files.values()))
    data.add_images(manifest.folder)
    files = code_files(manifest, needs, besides=data.files.values()) | data.files
    with (
        file.open("wb") as raw,
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=raw, mtime=0) as packed,
        tarfile.open(fileobj=packed, mode="w|") as archive,
    ):
        first: dict[Path, str] = {}
        for name, path in files.items():
            _add(archive, name, path, same_as=first.get(path))
            first.setdefault(path, name)
        if data.copies:
            entry = tarfile.TarInfo(COPIES)
            listed = json.dumps(data.copies).encode()
            entry.size = len(listed)
            archive.addfile(entry, io.BytesIO(listed))
    with file.open("rb") as written:
        return SnapshotArchive(file, hashlib.file_digest(written, "sha256").hexdigest())


def code_files(
    manifest: Manifest,
    needs: LocalPaths,
    *,
    without: Sequence[Path] = (),
    besides: Iterable[Path] = (),
    counts: Callable[[Path], bool] = lambda _: True,
) -> dict[str, Path]:
    """By their names in the code folder. The limit is for those that `counts` takes, and those `besides`."""
    folders = {PROJECT: manifest.folder} if needs.project else {}
    folders |= {f"{LIBRARIES}/{index}/{folder.name}": folder for index, folder in needs.libraries.items()}
    projects = {top: ProjectFiles.scan(folder, without) for top, folder in folders.items()}
    _require_small(
        {*besides, *(f for each in projects.values() for f in each.files if not f.is_symlink() and counts(f))}
    )
    for top, project in projects.items():
        project.drop_secrets(counts)
        for path, why in project.left_out.items():
            terminal.note(f"note: left out {path.relative_to(project.root) if top == PROJECT else path}, since {why}")
    for module in needs.modules:
        if Path(os.path.realpath(module)) not in projects[PROJECT].files:
            raise UserError(
                f"the run needs {module}, which would be left out; see the notes, .gitignore and .nrlignore"
            )
    return {
        f"{top}/{path.relative_to(project.root).as_posix()}": path
        for top, project in projects.items()
        for path in project.files
    }


def _require_small(files: set[Path]) -> None:
    sizes = sorted(((file.stat().st_size, file) for file in files), reverse=True)
    if (total := sum(size for size, _ in sizes)) > MAX_BYTES:
        largest = ", ".join(f"{file} ({size / 1e6:.0f} MB)" for size, file in sizes[:_LISTED])
        raise UserError(
            f"the code and data have {total / 1e6:.0f} MB, and launch freezes up to {MAX_BYTES // 10**6}; "
            f"list files in .nrlignore, or put large data on the storage. The largest are {largest}"
        )


def _add(archive: tarfile.TarFile, name: str, path: Path, same_as: str | None = None) -> None:
    """Without owners and times."""
    entry = tarfile.TarInfo(name)
    if path.is_symlink():
        entry.type = tarfile.SYMTYPE
        entry.linkname = os.path.relpath(os.path.realpath(path), path.parent)
    elif same_as:
        entry.type = tarfile.LNKTYPE
        entry.linkname = same_as
    else:
        entry.size = path.stat().st_size
        entry.mode = 0o755 if path.stat().st_mode & 0o100 else 0o644
        with path.open("rb") as stream:
            archive.addfile(entry, stream)
        return
    archive.addfile(entry)
