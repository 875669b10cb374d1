"""The metrics of the finished steps. They wait in memory while the storage is full or away."""

import logging
from collections.abc import Iterable

from nrl_api.base import Json
from nrl_api.run_directory import Row, RunDirectory

log = logging.getLogger(__name__)


class Journal:
    def __init__(self, directory: RunDirectory, attempt: int, rows: list[Row]) -> None:
        self.rows, self._directory, self._attempt = rows, directory, attempt
        self._behind = False

    def add(self, step: int, metrics: Row, samples: Iterable[Json]) -> None:
        self.rows.append({"step": step, **metrics})
        try:
            self._directory.require_turn(self._attempt)
            if self._behind:
                self.flush()
            else:
                self._directory.add_metrics(self.rows[-1])
            self._directory.write_samples(step, samples)
        except OSError as error:
            if not self._behind:
                log.warning("Cannot write to the run directory, and will keep trying: %s", error)
            self._behind = True

    def flush(self) -> None:
        """All anew, since a write that failed may have left half a line."""
        if self._behind:
            self._directory.require_turn(self._attempt)
            self._directory.write_metrics(self.rows)
            self._behind = False
