"""Shows a table's rows with the column names and the answers that a clean file would have."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from nrl_api.errors import UserError
from nrl_trainer.data.columns.roles import VERL_ANSWER, VERL_COLUMN, ColumnRoles
from nrl_trainer.data.conversations.messages import parse_content
from nrl_trainer.data.table import Row, Table, column_key
from nrl_trainer.data.values import as_flag, as_text, decode_nested

ANSWER = "answer"
_ROWS_SEARCHED_FOR_ANSWERS = 100  # They tell whether a set's conversations end with their answers.


def is_verl(table: Table) -> bool:
    """Whether the rows are in verl's layout, which has the answer at `reward_model.ground_truth`."""
    first_row = _StandardRows(table, None, None)[0]
    reward_model = first_row.get(VERL_COLUMN)
    return isinstance(reward_model, dict) and "ground_truth" in reward_model


def with_standard_columns(table: Table, answer_column: str | None, roles: ColumnRoles | None) -> Table:
    """Returns a view in which every row has every column, also under its name in lower case, and its `answer`."""
    rows = _StandardRows(table, answer_column, roles)
    columns = list(rows.columns)
    if rows.has_answers and ANSWER not in columns:
        columns.append(ANSWER)
    return replace(table, rows=rows, columns=columns)


class _StandardRows(Sequence[Row]):
    def __init__(self, table: Table, answer_column: str | None, roles: ColumnRoles | None) -> None:
        self._rows = table.rows
        self._answer_column = answer_column
        self._aliases = {name: column_key(name) for name in table.columns if name != column_key(name)}
        self.columns = list(dict.fromkeys([*table.columns, *self._aliases.values()]))
        self._object_columns = [name for name in (VERL_COLUMN, "extra_info") if name in self.columns]
        self._prompt_column: str | None = None
        self._infers_answers = False  # Whether each row is searched for one, since no column has them.
        self.has_answers = bool(answer_column)
        if not answer_column and roles and roles.use == "prompts" and ANSWER not in self.columns:
            self._prompt_column = roles.prompt
            self._infers_answers = True
            self.has_answers = any(row[ANSWER] is not None for row in islice(self, _ROWS_SEARCHED_FOR_ANSWERS))

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Row]:
        return map(self._standardize, self._rows)

    def __getitem__(self, index: int) -> Row:  # type: ignore[override]
        return self._standardize(self._rows[index])

    def _standardize(self, stored_row: Row) -> Row:
        row: Row = dict.fromkeys(self.columns) | stored_row
        for name, alias in self._aliases.items():
            if row[alias] is None:
                row[alias] = row[name]
        for name in self._object_columns:
            row[name] = decode_nested(row[name])

        answer_column = self._answer_column
        if answer_column == VERL_ANSWER:  # It keeps its type, since a function for verl expects that.
            row[ANSWER] = row[VERL_COLUMN].get("ground_truth") if isinstance(row[VERL_COLUMN], dict) else None
        elif answer_column:
            row[ANSWER] = row[answer_column] = as_text(row[answer_column])
            row |= {name: as_text(row[name]) for name, alias in self._aliases.items() if alias == answer_column}
        elif self._infers_answers:
            conversation = row[self._prompt_column] if self._prompt_column else None
            row[ANSWER] = _final_assistant_text(conversation) or _answer_in_label(row)
        return row


def _answer_in_label(row: Row) -> Any:
    """slime's data has the answer as `label`. One that is true or false is KTO's, and says nothing of the answer."""
    label = row.get("label")
    return None if isinstance(as_flag(label), bool) else as_text(label)


def _final_assistant_text(cell: Any) -> str | None:
    """Returns the text of a conversation's last message, if that is the assistant's."""
    try:
        content = parse_content(cell, "")
    except UserError:
        return None  # The error shows, with its line, when the prompt is read.
    return content[-1]["content"] if isinstance(content, list) and content[-1]["role"] == "assistant" else None
