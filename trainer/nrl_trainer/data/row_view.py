"""A table's rows with the names and the answers that a clean file would have."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from nrl_api.errors import UserError
from nrl_trainer.data.columns.roles import VERL, VERL_ANSWER, ColumnRoles
from nrl_trainer.data.conversations.messages import content_of
from nrl_trainer.data.table import Row, Table, column_key
from nrl_trainer.data.values import as_flag, as_text, nested

ANSWER = "answer"
_GLANCE = 100  # Rows that tell whether a set's conversations end with their answers.


def is_verl(table: Table) -> bool:
    model = _Rows(table, None, None)[0].get(VERL)
    return isinstance(model, dict) and "ground_truth" in model


def with_standard_columns(table: Table, answer: str | None, roles: ColumnRoles | None) -> Table:
    """Every row has every column, also under its name in lower case, and its answer as `answer`."""
    rows = _Rows(table, answer, roles)
    return replace(table, rows=rows, columns=[*dict.fromkeys([*rows.names, *[ANSWER] * rows.has_answers])])


class _Rows(Sequence[Row]):
    def __init__(self, table: Table, answer: str | None, roles: ColumnRoles | None) -> None:
        self._rows = table.rows
        self._answer = answer
        self._aliases = [(name, column_key(name)) for name in table.columns if name != column_key(name)]
        self.names = list(dict.fromkeys([*table.columns, *(alias for _, alias in self._aliases)]))
        self._objects = [name for name in (VERL, "extra_info") if name in self.names]
        self._conversation: str | None = None
        self._finds_answers = False  # Whether each row is searched for one, since no column has them.
        self.has_answers = bool(answer)
        if not answer and roles and roles.use == "prompts" and ANSWER not in self.names:
            self._conversation = roles.prompt
            self._finds_answers = True
            self.has_answers = any(row[ANSWER] is not None for row in islice(self, _GLANCE))

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Row]:
        return map(self._row, self._rows)

    def __getitem__(self, index: int) -> Row:  # type: ignore[override]
        return self._row(self._rows[index])

    def _row(self, written: Row) -> Row:
        row: Row = dict.fromkeys(self.names) | written
        for name, alias in self._aliases:
            if row[alias] is None:
                row[alias] = row[name]
        for name in self._objects:
            row[name] = nested(row[name])
        if self._answer == VERL_ANSWER:  # As written, since a function for verl expects its own types.
            row[ANSWER] = row[VERL].get("ground_truth") if isinstance(row[VERL], dict) else None
        elif self._answer:
            row[ANSWER] = row[self._answer] = as_text(row[self._answer])
            row |= {name: as_text(row[name]) for name, alias in self._aliases if alias == self._answer}
        elif self._finds_answers:
            row[ANSWER] = _last_reply(row[self._conversation] if self._conversation else None) or _label(row)
        return row


def _label(row: Row) -> Any:
    """slime's data has the answer as `label`. One that is true or false is KTO's, and says nothing of the answer."""
    label = row.get("label")
    return None if isinstance(as_flag(label), bool) else as_text(label)


def _last_reply(value: Any) -> str | None:
    with suppress(UserError):  # It shows, with its line, when the prompt is read.
        content = content_of(value, "")
        return content[-1]["content"] if isinstance(content, list) and content[-1]["role"] == "assistant" else None
    return None
