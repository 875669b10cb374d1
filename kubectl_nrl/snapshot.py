"""Freezes what a manifest names on this machine in one archive. The same files always give the same bytes."""

import gzip
import hashlib
import os
import tarfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from kubectl_nrl import terminal
from kubectl_nrl.manifest import Manifest
from kubectl_nrl.project import Project
from nrl_api.errors import UserError
from nrl_api.pods import STORAGE_PATH
from nrl_pod.layout import DATA, PROJECT

MAX_BYTES = 500 * 10**6
_LISTED = 5


@dataclass(frozen=True)
class Snapshot:
    file: Path
    digest: str


def freeze(manifest: Manifest, file: Path) -> Snapshot | None:
    """None if the run needs nothing from here. The folder is taken only if a reward is in it."""
    modules, data = _reward_files(manifest), _data(manifest)
    if not modules and not data:
        return None
    project = Project.scan(manifest.folder) if modules else Project(manifest.folder)
    named = _data_files(data) if data else {}
    _require_small({*(path for path in project.files if not path.is_symlink()), *named.values()})
    project.drop_secrets()
    for path, why in project.left_out.items():
        terminal.note(f"note: left out {path.relative_to(project.root)}, since {why}")
    for module in modules:
        if Path(os.path.realpath(module)) not in project.files:
            raise UserError(f"spec.rewards: {module} would be left out; see the notes, .gitignore and .nrlignore")

    with (
        file.open("wb") as raw,
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=raw, mtime=0) as packed,
        tarfile.open(fileobj=packed, mode="w|") as archive,
    ):
        inside = {path: f"{PROJECT}/{path.relative_to(project.root).as_posix()}" for path in project.files}
        for path, name in inside.items():
            _add(archive, name, path)
        for name, path in named.items():
            _add(archive, name, path, same_as=inside.get(path))
    with file.open("rb") as written:
        return Snapshot(file, hashlib.file_digest(written, "sha256").hexdigest())


def _reward_files(manifest: Manifest) -> list[Path]:
    names = (reward.name.partition(":")[0] for reward in manifest.run.spec.rewards if ":" in reward.name)
    paths = (manifest.folder / (name.replace(".", "/") + end) for name in names for end in (".py", "/__init__.py"))
    return [path for path in paths if os.path.isfile(path)]  # noqa: PTH113 - this never raises


def _data(manifest: Manifest) -> Path | None:
    """A path into a volume of the pods means that volume, whatever this machine has there."""
    spec = manifest.run.spec
    volumes = [STORAGE_PATH, *(mount.mount_path for mount in spec.mounts or ())]
    if any(PurePosixPath(spec.data.train.path).is_relative_to(volume) for volume in volumes):
        return None
    path = manifest.folder / spec.data.train.path
    return path if os.path.exists(path) else None  # noqa: PTH110 - this never raises


def _data_files(path: Path) -> dict[str, Path]:
    """By their names in the archive. The manifest names them, so no rule leaves them out, and links are followed."""
    top = f"{DATA}/{Path(os.path.normpath(path)).name}"
    if path.is_file():
        return {top: path.resolve()}
    visible = (file for file in path.rglob("*") if not any(p.startswith(".") for p in file.relative_to(path).parts))
    return {f"{top}/{file.relative_to(path).as_posix()}": file.resolve() for file in sorted(visible) if file.is_file()}


def _require_small(files: set[Path]) -> None:
    sizes = sorted(((file.stat().st_size, file) for file in files), reverse=True)
    if (total := sum(size for size, _ in sizes)) > MAX_BYTES:
        largest = ", ".join(f"{file} ({size / 1e6:.0f} MB)" for size, file in sizes[:_LISTED])
        raise UserError(
            f"the code and data have {total / 1e6:.0f} MB, and launch uploads up to {MAX_BYTES // 10**6}; "
            f"list files in .nrlignore, or put large data on the storage. The largest are {largest}"
        )


def _add(archive: tarfile.TarFile, name: str, path: Path, same_as: str | None = None) -> None:
    """Without owners and times."""
    entry = tarfile.TarInfo(name)
    if same_as:
        entry.type, entry.linkname = tarfile.LNKTYPE, same_as
    elif path.is_symlink():
        entry.type, entry.linkname = tarfile.SYMTYPE, os.path.relpath(os.path.realpath(path), path.parent)
    else:
        entry.size, entry.mode = path.stat().st_size, 0o755 if path.stat().st_mode & 0o100 else 0o644
        with path.open("rb") as stream:
            archive.addfile(entry, stream)
        return
    archive.addfile(entry)
