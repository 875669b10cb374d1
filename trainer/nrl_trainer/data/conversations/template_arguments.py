"""The arguments that a row gives the chat template."""

from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_api.spec.data import reserved_argument
from nrl_trainer.data.table import Row
from nrl_trainer.data.values import as_flag, nested, without_columnar_artifacts

COLUMN = "chat_template_kwargs"  # TRL's and ms-swift's.
_THINKING = "enable_thinking"  # verl has a column for this one argument.


def arguments_of(row: Row) -> dict[str, Any]:
    cell = row.get(COLUMN)
    is_empty = not cell or cell != cell  # pandas writes NaN for an empty cell.
    given = {} if is_empty else nested(cell)
    if not isinstance(given, dict):
        raise UserError(one_line(f'{COLUMN} must be an object such as {{"{_THINKING}": false}}, but is {cell!r}', 300))
    arguments: dict[str, Any] = without_columnar_artifacts(given)
    for name in arguments:
        if reason := reserved_argument(name):
            raise UserError(f"{COLUMN} cannot give {name}: {reason}")
    thinking = as_flag(row.get(_THINKING))
    return arguments if thinking is None else {_THINKING: bool(thinking)} | arguments
