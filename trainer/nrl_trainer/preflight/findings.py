"""Collects the problems that checks find, so that one does not hide the next."""

import logging
from collections.abc import Callable
from typing import TypeVar

from nrl_api.errors import SetupError, UserError, one_line
from nrl_trainer import failures

log = logging.getLogger(__name__)
T = TypeVar("T")


class Findings:
    """The errors of all checks so far, with each problem listed once."""

    def __init__(self) -> None:
        self._errors: list[Exception] = []
        self._problems: list[str] = []

    def check(self, subject: str, run: Callable[[], T]) -> T | None:
        """Returns the result of `run`, or records its error and returns None."""
        try:
            return run()
        except Exception as error:  # noqa: BLE001 - `raise_if_any` raises it
            self.add(error, subject)
            return None

    def add(self, error: Exception, subject: str = "") -> None:
        """Records an error. `subject` begins the line of one that is no `UserError`, and so names no field."""
        if isinstance(error, UserError) and error.problems:
            problems = error.problems
        else:
            problems = (one_line(f"{subject}: {type(error).__name__}: {error}", 400),)
        new_problems = [problem for problem in dict.fromkeys(problems) if problem not in self._problems]
        if new_problems:
            self._errors.append(error)
            self._problems += new_problems
        for problem in new_problems:  # At once, since the other checks may take a while.
            log.error("Found a problem: %s", one_line(problem))

    def raise_if_any(self) -> None:
        """Raises one error for all. It is worth another attempt only if nothing but outages were found."""
        if not self._errors:
            return
        if len(self._errors) == 1:
            raise self._errors[0]
        if all(map(failures.is_outage, self._errors)):
            raise UserError(*self._problems) from self._errors[0]
        error_type = SetupError if any(isinstance(error, SetupError) for error in self._errors) else UserError
        causes = [cause for cause in map(failures.error_to_trace, self._errors) if cause]
        group = BaseExceptionGroup("what the checks ran into", causes) if causes else None
        raise error_type(*self._problems) from group
