"""The metrics of the finished steps and evaluations. They wait in memory while the storage is full or away."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nrl_api.base import Json
from nrl_api.run_directory import Row, RunDirectory

log = logging.getLogger(__name__)


class Journal:
    def __init__(self, directory: RunDirectory, attempt: int, rows: list[Row], evaluations: list[Row]) -> None:
        self.rows, self.evaluations, self._directory, self._attempt = rows, evaluations, directory, attempt
        self._behind = False

    def add(self, step: int, metrics: Row, samples: Sequence[Json]) -> None:
        self.rows.append({"step": step, **metrics})
        with self._writing():
            if self._behind:
                self.flush()
            else:
                self._directory.add_metrics(self.rows[-1])
            if samples:
                self._directory.write_samples(step, samples)

    def add_evaluation(self, step: int, metrics: Row) -> None:
        self.evaluations.append({"step": step, **metrics})
        with self._writing():
            self._directory.write_evaluations(self.evaluations)

    def evaluation(self, step: int) -> Row:
        """Empty if it has none."""
        found = next((row for row in reversed(self.evaluations) if row["step"] == step), {})
        return {name: value for name, value in found.items() if name != "step"}

    def flush(self) -> None:
        """All anew, since a write that failed may have left half a line."""
        if self._behind:
            self._directory.require_turn(self._attempt)
            self._directory.write_metrics(self.rows)
            self._directory.write_evaluations(self.evaluations)
            self._behind = False

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self._directory.require_turn(self._attempt)
            yield
        except OSError as error:
            if not self._behind:
                log.warning("Cannot write to the run directory, and will keep trying: %s", error)
            self._behind = True
