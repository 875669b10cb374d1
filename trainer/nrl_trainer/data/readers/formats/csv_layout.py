"""Finds the separator and the header of a CSV or TSV file, from its first lines.

Each separator is tried, and the one with the best `_Score` wins. `csv.Sniffer` knows no title rows, and guesses
where two separators fit equally well.
"""

import csv
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from nrl_api.errors import UserError
from nrl_trainer.data.table import column_key

USUAL_COLUMNS = {
    *("prompt", "question", "problem", "query", "instruction", "input", "messages", "conversations", "text"),
    *("answer", "final_answer", "ground_truth", "solution", "target", "completion", "response", "output"),
    *("chosen", "rejected", "image", "images"),
}
_SEPARATORS = (",", "\t", ";", "|")
_SEPARATOR_DECLARATION = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)  # As Excel reads it.
_ROWS_SEARCHED_FOR_HEADER = 20
_MAX_TITLE_LINES_OVER_ONE_COLUMN = 3
_MAX_WORDS_IN_A_NAME = 3


class _Score(NamedTuple):
    """How well a separator fits. Scores compare field by field, and the greater is the better."""

    has_known_column: bool
    has_several_columns: bool
    fitting_share: float  # The share of the rows that are as wide as the header.
    minus_title_lines: int


@dataclass(frozen=True)
class CsvLayout:
    """How the first lines of a file read with one separator."""

    separator: str
    title_lines: int  # How many lines stand before the header.
    is_spaced: bool  # Whether a space follows every separator, as in a table that was typed.
    score: _Score
    sample: list[list[str]]  # The cells of the first lines, from the header on.

    @property
    def is_spaced_except_before_quotes(self) -> bool:
        """Whether a space follows every separator, except before some cells that are in quotes."""
        cells = [cell for row in self.sample for cell in row[1:] if cell]
        unquoted = [cell for cell in cells if not set(cell) & {self.separator, '"', "\n"}]
        return not self.is_spaced and bool(unquoted) and all(cell.startswith(" ") for cell in unquoted)


def find_layout(lines: list[str], expected_columns: Collection[str], label: str) -> CsvLayout | None:
    """Returns the layout that fits the lines best, or None if they are nothing but blank rows."""
    known_columns = _known_columns(expected_columns)
    if lines and (declaration := _SEPARATOR_DECLARATION.fullmatch(lines[0])):
        return _try_separator(declaration[1], ["\n", *lines[1:]], known_columns)
    layouts = {separator: _try_separator(separator, lines, known_columns) for separator in _SEPARATORS}
    if not all(layouts.values()):
        return None
    best, second, *_ = sorted(filter(None, layouts.values()), key=lambda layout: layout.score, reverse=True)
    if not best.score.has_several_columns:
        return layouts["\t"]  # In a single column, commas are text.
    if best.score == second.score:
        raise UserError(
            f"{label}:{best.title_lines + 1}: the separator could be {best.separator!r} or {second.separator!r}; "
            f"say which in a first line such as sep={best.separator}"
        )
    return best


def has_header(lines: list[str], expected_columns: Collection[str]) -> bool:
    """Whether the lines are a table, and not prose that has commas in it."""
    if lines and _SEPARATOR_DECLARATION.fullmatch(lines[0]):
        return True
    known_columns = _known_columns(expected_columns)
    layouts = (_try_separator(separator, lines, known_columns) for separator in _SEPARATORS)
    return any(layout is None or _is_table(layout) for layout in layouts)  # A table may have only blank rows.


def _known_columns(expected_columns: Collection[str]) -> set[str]:
    return USUAL_COLUMNS | set(map(column_key, expected_columns))


def _is_table(layout: CsvLayout) -> bool:
    score = layout.score
    if not score.has_several_columns:
        return score.has_known_column and layout.title_lines <= _MAX_TITLE_LINES_OVER_ONE_COLUMN
    header = layout.sample[0]
    are_names = all(map(_may_be_a_name, header))
    if score.has_known_column:
        return are_names or score.fitting_share == 1
    has_spaces = any(cell.startswith(" ") for cell in header[1:])  # As prose has after a comma.
    return are_names and (not has_spaces or all(len(cells) >= len(header) for cells in layout.sample))


def _may_be_a_name(cell: str) -> bool:
    return len(cell.split()) <= _MAX_WORDS_IN_A_NAME and not cell.rstrip().endswith((".", "!", "?"))


def _try_separator(separator: str, lines: list[str], known_columns: set[str]) -> CsvLayout | None:
    """Returns the layout that the lines have with this separator, or None if all their cells are then blank."""
    records = _records_by_line(separator, lines)
    if not records:
        return None
    first_lines = list(records)[:_ROWS_SEARCHED_FOR_HEADER]
    lines_with_known_column = [
        line for line in first_lines if any(column_key(cell).strip('"') in known_columns for cell in records[line])
    ]
    # A title has one cell, or else no known column where a later row has one.
    candidates = lines_with_known_column or first_lines
    header_line = next((line for line in candidates if _count_filled(records[line]) > 1), candidates[0])

    sample = [cells for line, cells in records.items() if line >= header_line]
    width = len(sample[0])
    score = _Score(
        has_known_column=bool(lines_with_known_column),
        has_several_columns=width > 1,
        fitting_share=sum(len(cells) == width for cells in sample) / len(sample),
        minus_title_lines=-header_line,
    )
    is_spaced = width > 1 and all(cell.startswith(" ") for cells in sample for cell in cells[1:width] if cell)
    return CsvLayout(separator, header_line, is_spaced, score, sample)


def _records_by_line(separator: str, lines: list[str]) -> dict[int, list[str]]:
    """Returns the cells of each record that is not blank, by the index of its first line."""
    records = {}
    reader = csv.reader(lines, delimiter=separator)
    first_line = 0
    with suppress(csv.Error):  # Reading the rows will name the fault.
        for cells in reader:
            if _count_filled(cells):
                records[first_line] = cells
            first_line = reader.line_num
    return records


def _count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
