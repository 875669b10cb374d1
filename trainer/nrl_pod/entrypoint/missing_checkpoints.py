"""Which of a program's checkpoints are surely gone, as seen from the head.

A profile, the chart or a webhook may give workers a volume that the head lacks. So a path that the head does not find
counts as gone only where the head is known to see the file system that held it.
"""

import os
from contextlib import suppress
from pathlib import Path

from nrl_api.storage.code_folder import CodeFolder
from nrl_pod.entrypoint.config import RunnerConfig


def missing_checkpoints(plan: RunnerConfig, project: Path | None) -> list[str]:
    """A relative path is from `project`, or else from the working folder."""
    files = {
        path: _real(Path(project or "", path)) for path in plan.checkpoints if "://" not in path and "\0" not in path
    }
    folders_in_sight = {file.parent for file in files.values() if os.path.exists(file)}  # noqa: PTH110 - never raises
    missing = []
    for path, file in files.items():
        with suppress(OSError):  # It cannot be looked at just now.
            if not file.exists() and (file.parent in folders_in_sight or _is_in_sight(file, plan)):
                missing.append(path)
    return missing


def _is_in_sight(file: Path, plan: RunnerConfig) -> bool:
    own_folders = (Path(plan.environment["NRL_RUN_DIRECTORY"]), CodeFolder.in_pod_folder(plan.door).path)
    if plan.local or any(file.is_relative_to(_real(folder)) for folder in own_folders):
        return True
    if not any(file.is_relative_to(_real(Path(volume))) for volume in plan.shared_volumes):
        return False
    # Where workers mount another volume inside a shared one, the head sees an empty folder.
    nearest_folder = next(parent for parent in file.parents if parent.exists())
    return any(nearest_folder.iterdir())


def _real(path: Path) -> Path:
    """Unlike `Path.resolve`, it bears with a loop of links."""
    return Path(os.path.realpath(path))
