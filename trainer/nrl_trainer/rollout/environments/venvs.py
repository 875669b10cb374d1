"""Installs an environment's library and packages into a venv of their own, once for each machine."""

import fcntl
import hashlib
import json
import logging
import os
import platform
import shutil
import sys
import venv
from pathlib import Path

from nrl_api.spec.environment import Environment
from nrl_pod import packages

log = logging.getLogger(__name__)
CACHE_VARIABLE = "NRL_VENVS"
LIBRARIES = {"openenv": "openenv==0.10.0", "verifiers": "verifiers==0.4.0", "reasoning-gym": "reasoning-gym==0.1.25"}
_STAMP = "installed.json"


def requirements(environment: Environment) -> list[str]:
    return [LIBRARIES[environment.kind], *(environment.packages or ())]


def name_of(environment: Environment) -> str:
    """Returns a name that changes with the packages, and with the Python that they are built for."""
    identity = [requirements(environment), sys.version, sys.base_prefix, platform.machine()]
    return f"{environment.kind}-{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]}"


def cache_folder() -> Path:
    if folder := os.environ.get(CACHE_VARIABLE):
        return Path(folder).resolve()
    if os.geteuid() == 0:  # Root's servers run as nobody, who cannot enter root's home.
        return Path("/var/cache/nrl/venvs")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nrl" / "venvs"


def ensure(environment: Environment, field: str, cache: Path) -> Path:
    """Returns the environment's venv in `cache`, and installs it if it is not there."""
    folder = cache / name_of(environment)
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The runs of a sweep start together.
        if not (folder / _STAMP).exists():
            wanted = requirements(environment)
            log.info("Installing %s into %s", ", ".join(wanted), folder)
            shutil.rmtree(folder, ignore_errors=True)
            venv.create(folder, symlinks=True)
            packages.install_into_venv(wanted, folder, f"spec.{field}.packages")
            (folder / _STAMP).write_text(json.dumps(wanted))
    return folder
