"""Installs `code.packages` beside the image's own, and an environment's packages into a venv."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_api.storage.code_folder import PACKAGES, CodeFolder

_FIELD = "spec.code.packages"


def archive_file(folder: CodeFolder) -> Path:
    """Returns the archive in which `install` leaves what it has installed."""
    return folder.path / "packages.tar.gz"


def install(requirements: Sequence[str], folder: CodeFolder) -> list[str]:
    """Installs the packages that the image lacks, and returns their names and versions.

    It takes two steps, since `--target` alone would install again what the image has, torch included.
    """
    report = folder.path / "pip-report.json"
    _pip("--dry-run", f"--report={report}", "--", *requirements)
    missing = json.loads(report.read_bytes())["install"]
    shutil.rmtree(folder.path / PACKAGES, ignore_errors=True)
    folder.packages.mkdir(parents=True)
    if missing:
        _pip("--no-deps", f"--target={folder.packages}", "--", *map(_pinned, missing))
    temporary = archive_file(folder).with_suffix(".draft")
    with tarfile.open(temporary, "w:gz", compresslevel=1) as archive:
        archive.add(folder.path / PACKAGES, PACKAGES)
    temporary.rename(archive_file(folder))
    return [f"{item['metadata']['name']} {item['metadata']['version']}" for item in missing]


def install_into_venv(requirements: Sequence[str], venv: Path, field: str) -> None:
    """Installs the packages and all that they need. The venv needs no pip of its own."""
    _pip("--", *requirements, options=[f"--python={venv / 'bin' / 'python'}"], field=field)


def _pinned(item: dict[str, Any]) -> str:
    """Returns a requirement for exactly the version that an item of pip's report resolved to."""
    name = item["metadata"]["name"]
    source = item["download_info"]
    if not item["is_direct"]:
        return f"{name}=={item['metadata']['version']}"
    vcs = source.get("vcs_info")
    url = f"{vcs['vcs']}+{source['url']}@{vcs['commit_id']}" if vcs else source["url"]
    if "subdirectory" in source:
        url += f"#subdirectory={source['subdirectory']}"
    return f"{name} @ {url}"


def _pip(*arguments: str, options: Sequence[str] = (), field: str = _FIELD) -> None:
    if not find_spec("pip"):
        raise UserError(f"{field}: the image has no pip; add it, or put the packages in the image")
    # -I, or a file of the user's in the working folder could take the place of pip.
    command = [sys.executable, "-I", "-m", "pip", *options, "install", "--no-input", "--disable-pip-version-check"]
    command += arguments
    # With --python, pip starts again without -I, and would take what is on this path as installed.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if result.returncode:
        print(result.stdout + result.stderr, flush=True)
        errors = [line for line in result.stderr.splitlines() if line.lower().startswith("error")]
        last_error = one_line((errors or [result.stderr])[-1].removeprefix("ERROR: "), 300)
        unreachable = "Retrying" in result.stderr
        hint = "the pod reaches no index; set PIP_INDEX_URL in spec.env" if unreachable else "check names and versions"
        raise UserError(f"{field}: pip says: {last_error}; {hint}")
