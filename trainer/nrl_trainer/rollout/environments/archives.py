"""Packs what an environment's pod gets over its first connection: code, and a venv's packages."""

import gzip
import hashlib
import io
import os
import tarfile
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import nrl_pod
from nrl_api.errors import UserError
from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_api.spec.code import MAX_BYTES
from nrl_api.spec.environment_servers import EnvironmentServer
from nrl_api.storage import fs
from nrl_api.storage.code_folder import CodeFolder
from nrl_trainer.rollout.environments import venvs

_MOVABLE_SHEBANG = b"#!/usr/bin/env python\n"


def store_code(job_config: TrainingJobConfig, server: EnvironmentServer, tokenizer: Any, folder: Path) -> Path:
    """Returns an archive in `folder` with our servers, and the project and the tokenizer where they are needed."""
    pod_package = Path(nrl_pod.__file__).parent
    files = {"nrl/nrl_pod/__init__.py": pod_package / "__init__.py"}
    files |= _files_below(pod_package / "environments", "nrl/nrl_pod/environments")
    files |= _project_files(job_config, server)
    with tempfile.TemporaryDirectory() as scratch:
        if server.environment.renderer:
            assert tokenizer is not None, "the driver gives the policy's"
            tokenizer.save_pretrained(Path(scratch, "tokenizer"))
            files |= _files_below(Path(scratch, "tokenizer"), "tokenizer")
        packed = _pack(files, Path(scratch))
        with packed.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        stored = folder / f"environment-{digest[:16]}.tar.gz"
        if fs.size(stored) is None:
            fs.copy_in(packed, stored)
    return stored


def store_packages(server: EnvironmentServer, folder: Path) -> Path:
    """Returns an archive in `folder` with the venv's packages. Later attempts get the same, and need no index."""
    stored = folder / f"{venvs.name_of(server.environment)}.tar.gz"
    if fs.size(stored) is None:
        with tempfile.TemporaryDirectory() as scratch:
            venv = venvs.ensure(server.environment, server.fields[0], Path(scratch))
            fs.copy_in(pack_venv(venv, Path(scratch)), stored)
    return stored


def pack_venv(venv: Path, scratch: Path) -> Path:
    """Leaves out the interpreter, for which the pod makes a venv anew. Scripts then find it on their PATH."""
    files: dict[str, Path | bytes] = {}
    for file in sorted((venv / "lib").rglob("*")):
        if file.is_file():
            files[file.relative_to(venv).as_posix()] = file
    for script in sorted((venv / "bin").iterdir()):
        if script.is_file() and not script.is_symlink():
            first_line, _, rest = script.read_bytes().partition(b"\n")
            is_python = first_line.startswith(b"#!") and b"python" in first_line
            files[f"bin/{script.name}"] = _MOVABLE_SHEBANG + rest if is_python else script
    return _pack(files, scratch)


def _project_files(job_config: TrainingJobConfig, server: EnvironmentServer) -> dict[str, Path]:
    """Returns the project's files, or none unless the environment's module is among them."""
    code = job_config.spec.code
    project = CodeFolder.in_pod_folder(job_config.pod_folder).project(code.path if code else None)
    package = (server.environment.module or "").partition(".")[0]
    if not (project and package and ((project / f"{package}.py").is_file() or (project / package).is_dir())):
        return {}
    files = _files_below(project, "project")
    if (size := sum(file.stat().st_size for file in files.values())) > MAX_BYTES:
        raise UserError(
            f"spec.{server.fields[0]}.name: the project has {size / 1e6:.0f} MB, and an environment may get "
            f"{MAX_BYTES // 10**6}; list large files in .nrlignore, or put the environment into an image"
        )
    return files


def _files_below(folder: Path, prefix: str) -> dict[str, Path]:
    return {f"{prefix}/{file.relative_to(folder).as_posix()}": file for file in sorted(_visible_files(folder))}


def _visible_files(folder: Path) -> Iterator[Path]:
    """A project from `code.path` or git has passed no snapshot's filter, and its hidden files may hold secrets."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
        paths = (Path(parent, name) for name in names if not name.startswith("."))
        yield from filter(Path.is_file, paths)


def _pack(files: Mapping[str, Path | bytes], scratch: Path) -> Path:
    """Follows links, and makes bytes a script. Only a library keeps its time, which its compiled form records."""
    packed = scratch / "archive.tar.gz"
    with (
        packed.open("wb") as stream,
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=stream, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w|") as archive,
    ):
        for name, source in files.items():
            entry = tarfile.TarInfo(name)
            data = source if isinstance(source, bytes) else source.read_bytes()
            entry.size = len(data)
            entry.mode = 0o755 if isinstance(source, bytes) or source.stat().st_mode & 0o100 else 0o644
            if isinstance(source, Path) and name.startswith("lib/"):
                entry.mtime = int(source.stat().st_mtime)
            archive.addfile(entry, io.BytesIO(data))
    return packed
