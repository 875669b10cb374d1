"""Reads the arguments that a row gives the chat template."""

from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_api.spec.data import reserved_argument
from nrl_trainer.data.table import Row
from nrl_trainer.data.values import as_flag, decode_nested, is_nan, without_columnar_artifacts

ARGUMENTS_COLUMN = "chat_template_kwargs"  # TRL and ms-swift have this column.
_THINKING = "enable_thinking"  # verl has a column for this one argument.


def arguments_of(row: Row) -> dict[str, Any]:
    """Returns the row's own arguments for the chat template, which most rows do not have."""
    cell = row.get(ARGUMENTS_COLUMN)
    value = {} if not cell or is_nan(cell) else decode_nested(cell)
    if not isinstance(value, dict):
        example = f'{{"{_THINKING}": false}}'
        raise UserError(one_line(f"{ARGUMENTS_COLUMN} must be an object such as {example}, but is {cell!r}", 300))
    arguments: dict[str, Any] = without_columnar_artifacts(value)
    for name in arguments:
        if reason := reserved_argument(name):
            raise UserError(f"{ARGUMENTS_COLUMN} cannot give {name}: {reason}")
    thinking = as_flag(row.get(_THINKING))
    return arguments if thinking is None else {_THINKING: bool(thinking)} | arguments
