"""Finds the columns of prompts and answers."""

from nrl_api.data import Columns
from nrl_api.errors import UserError, one_line, suggestion

_PROMPTS = ("prompt", "question", "problem", "query", "instruction", "messages")
_ANSWERS = ("answer", "final_answer", "ground_truth", "solution", "target")
_FIELD = "spec.data.train.columns"


def prompt_column(wanted: Columns, columns: list[str]) -> str:
    if wanted.prompt:
        return _existing("prompt", wanted.prompt, columns)
    match _usual(_PROMPTS, columns):
        case [only]:
            return only
        case []:
            raise UserError(one_line(f"{_FIELD}.prompt: no column has a usual name; choose from {', '.join(columns)}"))
        case several:
            raise UserError(f"{_FIELD}.prompt: it could be {' or '.join(several)}; name one")


def answer_column(wanted: Columns, columns: list[str]) -> str | None:
    """Sets with both `answer` and `solution` keep the short form in the first, so the order decides."""
    if wanted.answer:
        return _existing("answer", wanted.answer, columns)
    return next(iter(_usual(_ANSWERS, columns)), None)


def _usual(names: tuple[str, ...], columns: list[str]) -> list[str]:
    return [column for name in names for column in columns if column.strip().lower() == name]


def _existing(field: str, name: str, columns: list[str]) -> str:
    if name not in columns:
        raise UserError(one_line(f"{_FIELD}.{field}: the data has no column {name}; {suggestion(name, columns)}"))
    return name
