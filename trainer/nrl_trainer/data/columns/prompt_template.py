"""Makes a prompt of several columns, as a data set's `promptTemplate` says."""

import json
import re
from dataclasses import dataclass
from typing import Any

from nrl_api.errors import UserError, one_line, suggestion
from nrl_trainer.data.table import Row, Table, column_key
from nrl_trainer.data.values import as_model_text, decode_nested, without_columnar_artifacts

_BRACES = re.compile(r"\{(\{[^{}]+\})\}|\{([^{}]+)\}")  # A name in doubled braces stands for itself in single ones.
_LOOKS_LIKE_A_PATH = re.compile(r"[^\W\d]\w*(\.\w+|\[\d+\])*")
_PATH_STEP = re.compile(r"\.([^.\[]+)|\[(\d+)\]")


@dataclass(frozen=True)
class _ValuePath:
    """Where a placeholder such as {info.tags[1]} finds its value in a row."""

    column: str
    steps: tuple[str, ...] = ()  # Keys of objects, and indices of lists.

    def value_in(self, row: Row) -> Any:
        """Returns None where the row has nothing there."""
        value = row[self.column]
        for step in self.steps:
            value = decode_nested(value)
            if isinstance(value, list):
                value = value[int(step)] if step.isdecimal() and int(step) < len(value) else None
            else:
                value = value.get(step) if isinstance(value, dict) else None
        return value


@dataclass(frozen=True)
class PromptTemplate:
    """A text with placeholders for a row's values."""

    text: str
    paths: dict[str, _ValuePath]  # By what stands between their braces.

    @classmethod
    def parse(cls, text: str, columns: list[str], field: str) -> "PromptTemplate":
        """Finds the placeholders. Braces around anything but a name are text, as those of JSON and `\\boxed{}` are."""
        paths = {}
        problems = []
        for name in placeholders_in(text):
            if path := _parse_path(name, columns):
                paths[name] = path
            elif _LOOKS_LIKE_A_PATH.fullmatch(name):
                hint = f"{suggestion(name, columns)}, or write {{{{{name}}}}} for the text itself"
                problems.append(one_line(f"{field}: the data has no column for {{{name}}}; {hint}"))
        if problems:
            raise UserError(*problems)
        if not paths:
            raise UserError(one_line(f"{field}: it shows no column; put one in braces, such as {{{columns[0]}}}"))
        return cls(text, paths)

    @property
    def columns(self) -> set[str]:
        """The columns that it shows, in lower case."""
        return {column_key(path.column) for path in self.paths.values()}

    def require_keys(self, table: Table, field: str) -> None:
        """Refuses a nested key that no row has, since that is mistyped. Some rows may lack it."""
        for name, path in self.paths.items():
            if path.steps and all(path.value_in(row) is None for row in table.rows):
                raise UserError(one_line(f"{field}: no row has {{{name}}}; check the keys within {path.column}"))

    def fill(self, row: Row) -> str:
        """Returns the row's prompt. It takes one pass, so that braces in the row's values are only text."""

        def replacement(braces: re.Match[str]) -> str:
            escaped, name = braces.groups()
            if name in self.paths:
                return _format_value(self.paths[name].value_in(row))
            return escaped or braces[0]

        return _BRACES.sub(replacement, self.text)


def placeholders_in(text: str) -> list[str]:
    """Returns what stands between single braces, each once."""
    return list(dict.fromkeys(name for _, name in _BRACES.findall(text) if name))


def _parse_path(placeholder: str, columns: list[str]) -> _ValuePath | None:
    """Returns None if the placeholder names no column. A column whose own name has a dot goes before a nested key."""
    column = _find_column(placeholder, columns)
    steps = ""
    if column is None and (first_step := _PATH_STEP.search(placeholder)):
        column = _find_column(placeholder[: first_step.start()], columns)
        steps = placeholder[first_step.start() :]
    if column is None or _PATH_STEP.sub("", steps):
        return None
    return _ValuePath(column, tuple(key or index for key, index in _PATH_STEP.findall(steps)))


def _find_column(name: str, columns: list[str]) -> str | None:
    if name in columns:
        return name
    return next((column for column in columns if column_key(column) == name.lower()), None)


def _format_value(value: Any) -> str:
    value = as_model_text(value)
    if value is None or isinstance(value, str):
        return value or ""
    value = without_columnar_artifacts(value)
    return json.dumps(value, ensure_ascii=False, sort_keys=True, default=lambda _: "(bytes)")
