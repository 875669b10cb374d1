"""Gathers what checks find, so that one fault does not hide the next."""

import logging
from collections.abc import Callable
from typing import TypeVar

from nrl_api.errors import SetupError, UserError, one_line
from nrl_trainer import failures

log = logging.getLogger(__name__)
T = TypeVar("T")


class Findings:
    def __init__(self) -> None:
        self._errors: list[Exception] = []
        self._lines: list[str] = []

    def check(self, subject: str, run: Callable[[], T]) -> T | None:
        """None if it failed. `subject` begins the line of an error that nobody foresaw."""
        try:
            return run()
        except Exception as error:  # noqa: BLE001 - `raise_if_any` raises it
            self.add(error, subject)
            return None

    def add(self, error: Exception, subject: str = "") -> None:
        foreseen = error.problems if isinstance(error, UserError) else None
        lines = foreseen or [one_line(f"{subject}: {type(error).__name__}: {error}", 400)]
        if new := [line for line in dict.fromkeys(lines) if line not in self._lines]:
            self._errors.append(error)
            self._lines += new
            for line in new:  # At once, since the other checks may take a while.
                log.error("Found a problem: %s", one_line(line))

    def raise_if_any(self) -> None:
        """Raises one error for all. It is worth another attempt only if nothing but outages were found."""
        if not self._errors:
            return
        if len(self._errors) == 1:
            raise self._errors[0]
        if all(map(failures.is_outage, self._errors)):
            raise UserError(*self._lines) from self._errors[0]
        kind = SetupError if any(isinstance(error, SetupError) for error in self._errors) else UserError
        traced = [cause for cause in map(failures.error_to_trace, self._errors) if cause]
        raise kind(*self._lines) from (BaseExceptionGroup("what the checks ran into", traced) if traced else None)
