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
from nrl_api.spec.code import Git, archive_path
from nrl_api.storage import fs
from nrl_api.storage.code_folder import LIBRARIES, PROJECT, CodeFolder
from nrl_api.storage.run_directory import RunDirectory


def stage(job_config: JobConfig) -> CodeFolder:
    """Fills the pod's code folder afresh, since an earlier attempt's code may have changed its own files."""
    code = job_config.spec.code
    storage = job_config.spec.storage
    folder = CodeFolder.in_pod_folder(job_config.pod_folder)
    stored_code = RunDirectory(job_config.run_directory).code
    shutil.rmtree(folder.path, ignore_errors=True)
    folder.path.mkdir(parents=True, exist_ok=True)
    if job_config.local:
        project_is_elsewhere = code and (code.git or code.path)
        for part in (LIBRARIES,) if project_is_elsewhere else (PROJECT, LIBRARIES):
            if (stored_code / part).is_dir():
                (folder.path / part).symlink_to(stored_code / part)
    elif code and code.snapshot and storage:
        unpack_snapshot(fs.to_path(archive_path(storage.root, code.snapshot)), code.snapshot, folder.path)
    if code and code.git:
        _stage_repository(code.git, stored_code, folder)
    if code and code.packages:
        with suppress(FileNotFoundError):  # No attempt has installed them yet.
            _unpack(_packages_archive(job_config), folder.path, "spec.code.packages")
    return folder


def keep_packages(job_config: JobConfig, packed: Path) -> None:
    """Moves the installed packages into the run directory, so that later attempts have the same and need no index."""
    fs.copy_in(packed, _packages_archive(job_config))
    packed.unlink()


def unpack_snapshot(archive: Path, digest: str, folder: Path) -> None:
    """Unpacks the code snapshot into the folder, if it still has its digest."""
    try:
        _unpack(archive, folder, "spec.code.snapshot", digest)
    except FileNotFoundError:
        raise UserError(f"spec.code.snapshot: there is no {archive}; launch the run from its folder") from None


def _stage_repository(source: Git, stored_code: Path, folder: CodeFolder) -> None:
    """Unpacks the repository. Only the first attempt fetches it, so the run keeps its commit when the branch moves."""
    archive = stored_code / _archive_name("git", source.url, source.revision, source.sub_path)
    if fs.size(archive) is None:
        from nrl_api.code_delivery import git

        with tempfile.TemporaryDirectory(dir=folder.path) as scratch:
            fs.copy_in(git.archive(source, Path(scratch)), archive)
    shutil.rmtree(folder.path / PROJECT, ignore_errors=True)
    _unpack(archive, folder.path, "spec.code.git")


def _packages_archive(job_config: JobConfig) -> Path:
    code = job_config.spec.code
    name = _archive_name("packages", code and code.packages, job_config.spec.image)
    return RunDirectory(job_config.run_directory).code / name


def _archive_name(kind: str, *identity: object) -> str:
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
