"""Finds which of a program's checkpoints are surely gone, as seen from the head.

A profile, the chart or a webhook may give workers a volume that the head lacks. So a path that the head does not find
counts as gone only where the head is known to see the file system that held it.
"""

import os
from contextlib import suppress
from pathlib import Path

from nrl_api.storage.code_folder import CodeFolder
from nrl_pod.entrypoint.config import RunnerConfig


def missing_checkpoints(config: RunnerConfig, project: Path | None) -> list[str]:
    """Returns the checkpoints that are gone. A relative path is from `project`, or else from the working folder."""
    files = {
        path: _real_path(Path(project or "", path))
        for path in config.checkpoints
        if "://" not in path and "\0" not in path
    }
    visible_folders = {file.parent for file in files.values() if os.path.exists(file)}  # noqa: PTH110 - never raises
    missing = []
    for path, file in files.items():
        with suppress(OSError):  # It cannot be looked at just now.
            if not file.exists() and (file.parent in visible_folders or _is_visible_to_head(file, config)):
                missing.append(path)
    return missing


def _is_visible_to_head(file: Path, config: RunnerConfig) -> bool:
    own_folders = (Path(config.environment["NRL_RUN_DIRECTORY"]), CodeFolder.in_pod_folder(config.pod_folder).path)
    if config.local or any(file.is_relative_to(_real_path(folder)) for folder in own_folders):
        return True
    if not any(file.is_relative_to(_real_path(Path(volume))) for volume in config.shared_volumes):
        return False
    # Where workers mount another volume inside a shared one, the head sees an empty folder.
    nearest_folder = next(parent for parent in file.parents if parent.exists())
    return any(nearest_folder.iterdir())


def _real_path(path: Path) -> Path:
    """Resolves links. Unlike `Path.resolve`, it does not raise on a loop of them."""
    return Path(os.path.realpath(path))
