"""A program's steps and checkpoints, in its run directory. To take the same reports again changes nothing."""

import json
from contextlib import suppress

from nrl_api import places
from nrl_api.errors import UserError
from nrl_api.progress import progress_of
from nrl_api.run_directory import Row, RunDirectory
from nrl_api.status import MAX_CHECKPOINTS, Checkpoint, Progress
from nrl_operator.programs.reports import Report

_KEPT_IN_MEMORY = ("step", "reward", "stepSeconds")  # Of all but the last step.


class Ledger:
    def __init__(self, directory: RunDirectory) -> None:
        self._directory, self._list = directory, directory.reported_checkpoints
        rows = directory.metrics()
        if not all(isinstance(row, dict) and isinstance(row.get("step"), int) for row in rows):
            raise UserError("the run directory's metrics.jsonl is nrl's to write; report through $NRL_PROGRESS instead")
        self._rows = [_slim(row) for row in rows]
        self._unwritten: list[Row] = []
        self._rewind_to: int | None = None
        self._last: Report | None = None
        self._total: int | None = None
        self._saved: dict[int, str] = {}
        with suppress(FileNotFoundError, ValueError):
            self._saved = {int(step): path for step, path in json.loads(places.read(self._list)).items()}
        self._listed = dict(self._saved)

    def add(self, report: Report) -> None:
        self._total = report.total_steps or self._total
        if report.checkpoint:
            self._saved = dict(sorted((self._saved | {report.step: report.checkpoint}).items())[-MAX_CHECKPOINTS:])
            if report.metrics is None:  # It may be written in the background, and be of an earlier step.
                return
        while self._rows and self._rows[-1]["step"] >= max(report.step, 1):
            self._rows.pop()
            if self._unwritten:
                self._unwritten.pop()
            else:
                self._rewind_to = max(0, report.step - 1)
        if report.step:
            self._unwritten.append({**(report.metrics or {}), "step": report.step})
            self._rows.append(_slim(self._unwritten[-1]))
        self._last = report

    def know_checkpoints(self, paths: dict[int, str]) -> None:
        self._saved = dict(sorted(paths.items())[-MAX_CHECKPOINTS:])

    def write(self) -> None:
        """What fails is still owed."""
        if self._rewind_to is not None:
            self._directory.rewind(self._rewind_to)
            self._rewind_to = None
        if rows := self._unwritten:
            self._rewind_to = int(rows[0]["step"]) - 1  # In case only some arrive.
            self._directory.add_metrics(*rows)
            self._unwritten, self._rewind_to = [], None
        self._saved = {step: path for step, path in self._saved.items() if not self._is_gone(path)}
        if self._saved != self._listed:
            places.replace(self._list, json.dumps(self._saved).encode())
            self._listed = dict(self._saved)

    def progress(self) -> Progress | None:
        if not (last := self._last):
            return None
        rows = [*self._rows[:-1], last.metrics or {}] if last.step else []
        return progress_of(last.step, self._total, rows, self._seconds(last.step))

    def checkpoints(self) -> list[Checkpoint]:
        saved = sorted(self._saved.items(), reverse=True)
        return [Checkpoint(step=step, path=path, trained_seconds=round(self._seconds(step))) for step, path in saved]

    def _seconds(self, step: int) -> float:
        return sum(row.get("stepSeconds", 0) for row in self._rows if row["step"] <= step)

    def _is_gone(self, path: str) -> bool:
        """The program has pruned it. We see only the run directory, and not its other volumes."""
        within = places.on_disk(self._directory.path) and path.startswith(f"{self._directory.path}/")
        return within and places.size(places.place(path)) is None


def _slim(row: Row) -> Row:
    return {name: row[name] for name in _KEPT_IN_MEMORY if name in row}
