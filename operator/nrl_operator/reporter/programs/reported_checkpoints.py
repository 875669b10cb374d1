"""The checkpoints that a program has reported and that are still there, in its run directory's `checkpoints.json`."""

import math
import time
from collections.abc import Collection, Mapping

from nrl_api.status import MAX_CHECKPOINTS
from nrl_api.storage import fs
from nrl_api.storage.run_directory import RunDirectory

_OBJECT_STORE_SECONDS = 60  # Between checks of the checkpoints there, since each check is a request.


class ReportedCheckpoints:
    """The paths of a program's newest checkpoints."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self.paths = directory.checkpoint_paths()  # By step, in order.
        self._written = dict(self.paths)
        self._seen_paths: set[str] = set()
        self._checked_store_at = -math.inf

    def add(self, step: int, path: str) -> None:
        self.replace(self.paths | {step: path})

    def replace(self, paths: Mapping[int, str]) -> None:
        self.paths = dict(sorted(paths.items())[-MAX_CHECKPOINTS:])

    def forget(self, paths: Collection[str]) -> None:
        self.paths = {step: path for step, path in self.paths.items() if path not in paths}

    def forget_removed(self) -> None:
        """Drops the checkpoints that the program has removed.

        Its pods may have volumes that we lack, so a path outside the storage is gone only if we have seen it before.
        """
        root = str(self._directory.path)
        candidates = {path for path in self.paths.values() if path.startswith("/")}
        if "://" in root and time.monotonic() - self._checked_store_at > _OBJECT_STORE_SECONDS:
            self._checked_store_at = time.monotonic()
            bucket = "/".join(root.split("/")[:3])
            candidates |= {path for path in self.paths.values() if path.startswith(f"{bucket}/")}
        missing = set(filter(_is_missing, candidates))
        self._seen_paths = self._seen_paths.intersection(self.paths.values()) | (candidates - missing)
        self.forget(
            {path for path in missing if path in self._seen_paths or "://" in path or path.startswith(f"{root}/")}
        )

    def write(self) -> None:
        if self.paths != self._written:
            self._directory.write_checkpoint_paths(self.paths)
            self._written = dict(self.paths)


def _is_missing(path: str) -> bool:
    """Whether the path surely does not exist. One that cannot be checked just now may."""
    try:
        location = fs.to_path(path)
        size = fs.size(location)
        return size is None if fs.on_disk(location) else not (size or fs.sizes(location))
    except (OSError, ValueError):
        return False
