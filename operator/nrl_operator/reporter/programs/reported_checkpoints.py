"""The checkpoints that a program has reported and that are still there, in its run directory's `checkpoints.json`."""

import math
import time
from collections.abc import Collection, Mapping

from nrl_api.status import MAX_CHECKPOINTS
from nrl_api.storage import fs
from nrl_api.storage.run_directory import RunDirectory

_OBJECT_STORE_SECONDS = 60  # Between looks at checkpoints there, since each look is a request.


class ReportedCheckpoints:
    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self.paths = directory.checkpoint_paths()  # By step, in order.
        self._written = dict(self.paths)
        self._seen: set[str] = set()
        self._looked_in_store_at = -math.inf

    def add(self, step: int, path: str) -> None:
        self.replace(self.paths | {step: path})

    def replace(self, paths: Mapping[int, str]) -> None:
        self.paths = dict(sorted(paths.items())[-MAX_CHECKPOINTS:])

    def forget(self, paths: Collection[str]) -> None:
        self.paths = {step: path for step, path in self.paths.items() if path not in paths}

    def forget_removed(self) -> None:
        """The program's pods may have volumes that we lack, so elsewhere a path is gone only if we have seen it."""
        root = str(self._directory.path)
        candidates = {path for path in self.paths.values() if path.startswith("/")}
        if "://" in root and time.monotonic() - self._looked_in_store_at > _OBJECT_STORE_SECONDS:
            self._looked_in_store_at = time.monotonic()
            bucket = "/".join(root.split("/")[:3])
            candidates |= {path for path in self.paths.values() if path.startswith(f"{bucket}/")}
        missing = set(filter(_is_missing, candidates))
        self._seen = self._seen.intersection(self.paths.values()) | (candidates - missing)
        self.forget({path for path in missing if path in self._seen or "://" in path or path.startswith(f"{root}/")})

    def write(self) -> None:
        if self.paths != self._written:
            self._directory.write_checkpoint_paths(self.paths)
            self._written = dict(self.paths)


def _is_missing(path: str) -> bool:
    """A path that cannot be looked at just now is not."""
    try:
        place = fs.to_path(path)
        size = fs.size(place)
        return size is None if fs.on_disk(place) else not (size or fs.sizes(place))
    except (OSError, ValueError):
        return False
