"""Makes a prompt of several columns."""

import json
import re
from dataclasses import dataclass
from typing import Any

from nrl_api.errors import UserError, one_line, suggestion
from nrl_trainer.data.table import Row, Table, column_key
from nrl_trainer.data.values import for_the_model, nested, without_columnar_artifacts

_BRACES = re.compile(r"\{(\{[^{}]+\})\}|\{([^{}]+)\}")  # A name in doubled braces stands for itself in single ones.
_LIKE_A_PATH = re.compile(r"[^\W\d]\w*(\.\w+|\[\d+\])*")
_STEP = re.compile(r"\.([^.\[]+)|\[(\d+)\]")


@dataclass(frozen=True)
class _Path:
    column: str
    steps: tuple[str, ...] = ()  # Keys of objects, and indices of lists.

    def value(self, row: Row) -> Any:
        """None where the row has nothing there."""
        value = row[self.column]
        for step in self.steps:
            value = nested(value)
            if isinstance(value, list):
                value = value[int(step)] if step.isdecimal() and int(step) < len(value) else None
            else:
                value = value.get(step) if isinstance(value, dict) else None
        return value


@dataclass(frozen=True)
class PromptTemplate:
    text: str
    paths: dict[str, _Path]  # By what stands between their braces.

    @classmethod
    def of(cls, text: str, columns: list[str], field: str) -> "PromptTemplate":
        """Braces around anything but a name are text, as those of JSON and of `\\boxed{}` are."""
        paths = {}
        problems = []
        for name in names_in(text):
            if path := _path(name, columns):
                paths[name] = path
            elif _LIKE_A_PATH.fullmatch(name):
                hint = f"{suggestion(name, columns)}, or write {{{{{name}}}}} for the text itself"
                problems.append(one_line(f"{field}: the data has no column for {{{name}}}; {hint}"))
        if problems:
            raise UserError(*problems)
        if not paths:
            raise UserError(one_line(f"{field}: it shows no column; put one in braces, such as {{{columns[0]}}}"))
        return cls(text, paths)

    @property
    def columns(self) -> set[str]:
        """In lower case."""
        return {column_key(path.column) for path in self.paths.values()}

    def require_keys(self, table: Table, field: str) -> None:
        """A row may lack a nested key, but one that all rows lack is mistyped."""
        for name, path in self.paths.items():
            if path.steps and all(path.value(row) is None for row in table.rows):
                raise UserError(one_line(f"{field}: no row has {{{name}}}; check the keys within {path.column}"))

    def filled(self, row: Row) -> str:
        """In one pass, so that braces in a row's values are only text."""

        def replacement(braces: re.Match[str]) -> str:
            path = self.paths.get(braces[2])
            return _text(path.value(row)) if path else braces[1] or braces[0]

        return _BRACES.sub(replacement, self.text)


def names_in(text: str) -> list[str]:
    return list(dict.fromkeys(name for _, name in _BRACES.findall(text) if name))


def _path(name: str, columns: list[str]) -> _Path | None:
    """A column whose own name has a dot goes before a nested key."""
    first = name
    steps = ""
    if _column(name, columns) is None and (step := _STEP.search(name)):
        first = name[: step.start()]
        steps = name[step.start() :]
    column = _column(first, columns)
    if column is None or _STEP.sub("", steps):
        return None
    return _Path(column, tuple(key or index for key, index in _STEP.findall(steps)))


def _column(name: str, columns: list[str]) -> str | None:
    return name if name in columns else next((column for column in columns if column_key(column) == name.lower()), None)


def _text(value: Any) -> str:
    value = for_the_model(value)
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(
        without_columnar_artifacts(value), ensure_ascii=False, sort_keys=True, default=lambda _: "(bytes)"
    )
