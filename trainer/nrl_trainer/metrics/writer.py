"""Writes the metrics of steps and evaluations to the run directory."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nrl_api.schema.base import Json
from nrl_api.storage.appendable_file import AppendableFile
from nrl_api.storage.ownership import ForeignFileError
from nrl_api.storage.run_directory import Row, RunDirectory, append_rows

log = logging.getLogger(__name__)


class _Backlog:
    """The rows that are still to be appended to a file."""

    def __init__(self, file: AppendableFile) -> None:
        self.rows: list[Row] = []
        self._file = file
        self._size: int | None = None  # Where its last complete row ends.

    def write(self) -> None:
        if not self.rows:
            return
        if self._size is None:
            self._file.prepare_to_write()
            self._size = sum(map(len, self._file.lines()))
        if self._file.size() > self._size:  # A crash left half a line, or a write that failed arrived in part.
            self._file.truncate(self._size)
        self._size += append_rows(self._file, self.rows)
        self.rows.clear()


class MetricsWriter:
    """Holds all metrics of the run, and stores new ones. They wait in memory while the storage is full or down."""

    def __init__(self, directory: RunDirectory, attempt: int, rows: list[Row], evaluations: list[Row]) -> None:
        self.rows = rows
        self.evaluations = evaluations
        self._directory = directory
        self._attempt = attempt
        self._unwritten_steps = _Backlog(AppendableFile(directory.metrics_file))
        self._unwritten_evaluations = _Backlog(AppendableFile(directory.evaluations_file))
        self._failing = False

    @property
    def last_evaluated_step(self) -> int:
        """The step of the last evaluation, or 0 before the first."""
        return int(self.evaluations[-1]["step"]) if self.evaluations else 0

    def add(self, step: int, metrics: Row, samples: Sequence[Json]) -> None:
        """Records a step's metrics and its samples. A failure to write them is only logged."""
        self.rows.append({"step": step, **metrics})
        self._unwritten_steps.rows.append(self.rows[-1])
        with self._warning_of_failure():
            self.flush()
            if samples:
                self._directory.write_samples(step, samples)

    def add_evaluation(self, step: int, metrics: Row) -> None:
        self.evaluations.append({"step": step, **metrics})
        self._unwritten_evaluations.rows.append(self.evaluations[-1])
        with self._warning_of_failure():
            self.flush()

    def evaluation(self, step: int) -> Row:
        """Returns the metrics of the step's evaluation, which are empty if it has had none."""
        latest = next((row for row in reversed(self.evaluations) if row["step"] == step), {})
        return {name: value for name, value in latest.items() if name != "step"}

    def flush(self) -> None:
        """Writes the rows that are waiting, or raises."""
        if self._unwritten_steps.rows or self._unwritten_evaluations.rows:
            self._directory.require_not_superseded(self._attempt)
            self._unwritten_steps.write()
            self._unwritten_evaluations.write()

    @contextmanager
    def _warning_of_failure(self) -> Iterator[None]:
        try:
            yield
        except ForeignFileError as error:
            log.warning("The step's samples are not kept: %s", error)
        except OSError as error:
            if not self._failing:
                log.warning("Cannot write to the run directory, and will keep trying: %s", error)
            self._failing = True
        else:
            self._failing = False
