"""Fills the head's code folder from the storage. What came from the network once is kept in the run directory."""

import hashlib
import json
import shutil
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

from nrl_api.errors import UserError
from nrl_api.protocol.job_config import JobConfig
from nrl_api.spec.code import archive_path
from nrl_api.storage import fs
from nrl_api.storage.code_folder import LIBRARIES, PROJECT, CodeFolder
from nrl_api.storage.run_directory import RunDirectory


def stage(assignment: JobConfig) -> CodeFolder:
    """Afresh for each attempt, since the code may have changed its own files."""
    code = assignment.spec.code
    storage = assignment.spec.storage
    folder = CodeFolder.in_pod_folder(assignment.door)
    kept = RunDirectory(assignment.run_directory).code
    shutil.rmtree(folder.path, ignore_errors=True)
    folder.path.mkdir(parents=True, exist_ok=True)
    if assignment.local:
        for part in (PROJECT, LIBRARIES):
            if (kept / part).is_dir() and not (part == PROJECT and code and (code.git or code.path)):
                (folder.path / part).symlink_to(kept / part)
    elif code and code.snapshot and storage:
        unpack_snapshot(fs.to_path(archive_path(storage.root, code.snapshot)), code.snapshot, folder.path)
    if code and code.git:
        archive = kept / _name("git", code.git.url, code.git.revision, code.git.sub_path)
        if fs.size(archive) is None:
            from nrl_api.code_delivery import git

            with tempfile.TemporaryDirectory(dir=folder.path) as scratch:
                fs.copy_in(git.archive(code.git, Path(scratch)), archive)
        shutil.rmtree(folder.path / PROJECT, ignore_errors=True)
        _unpack(archive, folder.path, "spec.code.git")
    if code and code.packages:
        with suppress(FileNotFoundError):
            _unpack(_packages_archive(assignment), folder.path, "spec.code.packages")
    return folder


def keep_packages(assignment: JobConfig, packed: Path) -> None:
    """So that later attempts have the same versions, and need no index."""
    fs.copy_in(packed, _packages_archive(assignment))
    packed.unlink()


def unpack_snapshot(archive: Path, digest: str, folder: Path) -> None:
    try:
        _unpack(archive, folder, "spec.code.snapshot", digest)
    except FileNotFoundError:
        raise UserError(f"spec.code.snapshot: there is no {archive}; launch the run from its folder") from None


def _packages_archive(assignment: JobConfig) -> Path:
    code = assignment.spec.code
    name = _name("packages", code and code.packages, assignment.spec.image)
    return RunDirectory(assignment.run_directory).code / name


def _name(kind: str, *identity: object) -> str:
    return f"{kind}-{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]}.tar.gz"


def _unpack(archive: Path, folder: Path, field: str, digest: str | None = None) -> None:
    with tempfile.TemporaryFile(dir=folder) as copy:
        with fs.as_os_errors(archive), archive.open("rb") as stream:
            shutil.copyfileobj(stream, copy)
        copy.seek(0)
        if digest and hashlib.file_digest(copy, "sha256").hexdigest() != digest:
            raise UserError(f"{field}: {archive} has changed since the launch; launch again to mend it")
        copy.seek(0)
        try:
            with tarfile.open(fileobj=copy) as files:
                files.extractall(folder, filter="data")  # Refuses whatever would reach out of the folder.
        except (tarfile.TarError, EOFError) as error:
            raise UserError(f"{field}: cannot unpack {archive}: {error}") from None
