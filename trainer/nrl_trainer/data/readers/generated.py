"""Rows that are made from their numbers, so that each attempt of a run has the same ones."""

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_api.spec.data import DataSet
from nrl_trainer import user_code
from nrl_trainer.data.table import Row, Table


def task_prompt(task: object) -> str:
    """Returns what stands in a row for the prompt of an environment's task, which only the environment knows."""
    return f"Task {task}"


def environment_tasks(source: DataSet) -> Table:
    """Returns a row for each task's number. It needs no server, since the preflight has none."""
    return Table.of([{"prompt": task_prompt(task), "task": task} for task in source.row_numbers], source.path)


def rows_of_function(source: DataSet, field: str, project: Path) -> Table:
    """Returns what the user's function makes of each number."""
    where = f"spec.data.{field}.path: {source.path}"
    function = user_code.load(source.path, project, where)
    random_state = random.getstate()
    try:
        rows = [_make_row(function, number, where) for number in source.row_numbers]
        first_again = _make_row(function, source.row_numbers[0], where)
    finally:
        random.setstate(random_state)
    if first_again != rows[0]:
        raise UserError(
            f"{where} made two different rows of the number {source.row_numbers[0]}, so the run could not resume; "
            "seed its random numbers with the row's number"
        )
    return Table.of(rows, source.path)


def _make_row(function: Callable[[int], Any], number: int, where: str) -> Row:
    random.seed(number)
    try:
        row = function(number)
    except (Exception, SystemExit) as error:  # The user's function can raise anything.
        reason = one_line(f"{type(error).__name__}: {error}", 400)
        raise UserError(f"{where} failed on the number {number}: {reason}; mend it") from error
    if not isinstance(row, dict):
        raise UserError(one_line(f"{where} must return a dict of columns, but gave {row!r}", 400))
    try:
        copy: Row = json.loads(json.dumps(row))
    except (TypeError, ValueError) as error:
        raise UserError(f"{where} made a row of the number {number} that is no JSON: {error}; convert it") from None
    return copy
