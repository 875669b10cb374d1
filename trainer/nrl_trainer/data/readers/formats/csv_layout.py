"""Finds the separator and the header of a table, from its first lines."""

import csv
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from nrl_api.errors import UserError
from nrl_trainer.data.table import column_key

_SEPARATORS = (",", "\t", ";", "|")
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)  # As Excel reads it.
_TITLE_ROWS = 20
_TITLE_LINES_OF_ONE_COLUMN = 3
USUAL_NAMES = {
    *("prompt", "question", "problem", "query", "instruction", "input", "messages", "conversations", "text"),
    *("answer", "final_answer", "ground_truth", "solution", "target", "completion", "response", "output"),
    *("chosen", "rejected", "image", "images"),
}


@dataclass(frozen=True)
class CsvLayout:
    separator: str
    above: int  # Lines before the header.
    spaced: bool  # Whether a space follows every separator, as in a table that was typed.
    merit: tuple[bool, bool, float, int]  # A known name, several columns, the share of rows that fit, a short title.
    table: list[list[str]]  # The cells of the first lines, from the header on.

    @property
    def spaced_but_for_quotes(self) -> bool:
        """Whether a space follows every separator, except before some cells that are in quotes."""
        cells = [cell for row in self.table for cell in row[1:] if cell]
        unquoted = [cell for cell in cells if not set(cell) & {self.separator, '"', "\n"}]
        return not self.spaced and bool(unquoted) and all(cell.startswith(" ") for cell in unquoted)


def find(lines: list[str], names: Collection[str], shown: str) -> CsvLayout | None:
    """`names` are columns that the manifest expects. None if there is nothing but blank rows."""
    known = USUAL_NAMES | {column_key(name) for name in names}
    if lines and (declared := _DECLARED.fullmatch(lines[0])):
        return _with(declared[1], ["\n", *lines[1:]], known)
    layouts = [_with(separator, lines, known) for separator in _SEPARATORS]
    if not all(layouts):
        return None
    best, second, *_ = sorted(filter(None, layouts), key=lambda each: each.merit, reverse=True)
    if not best.merit[1]:
        return layouts[1]  # In a single column, commas are text.
    if best.merit == second.merit:
        raise UserError(
            f"{shown}:{best.above + 1}: the separator could be {best.separator!r} or {second.separator!r}; "
            f"say which in a first line such as sep={best.separator}"
        )
    return best


def has_header(lines: list[str], names: Collection[str]) -> bool:
    """Whether the lines are a table, and not prose that has commas in it."""
    known = USUAL_NAMES | {column_key(name) for name in names}
    if lines and _DECLARED.fullmatch(lines[0]):
        return True
    layouts = (_with(separator, lines, known) for separator in _SEPARATORS)
    return any(layout is None or _is_table(layout) for layout in layouts)  # A table may have only blank rows.


def _is_table(layout: CsvLayout) -> bool:
    has_known_name, has_several_columns, fitting_share, _ = layout.merit
    if not has_several_columns:
        return has_known_name and layout.above <= _TITLE_LINES_OF_ONE_COLUMN
    header = layout.table[0]
    are_names = all(len(cell.split()) <= 3 and not cell.rstrip().endswith((".", "!", "?")) for cell in header)
    if has_known_name:
        return are_names or fitting_share == 1
    has_spaces = any(cell.startswith(" ") for cell in header[1:])  # As prose has after a comma.
    return are_names and (not has_spaces or all(len(cells) >= len(header) for cells in layout.table))


def _with(separator: str, lines: list[str], known: set[str]) -> CsvLayout | None:
    records = {}
    reader = csv.reader(lines, delimiter=separator)
    above = 0
    with suppress(csv.Error):  # Reading the rows will name it.
        for cells in reader:
            if _filled(cells):
                records[above] = cells
            above = reader.line_num
    if not records:
        return None
    first = list(records)[:_TITLE_ROWS]
    named = [at for at in first if any(column_key(cell).strip('"') in known for cell in records[at])]
    # A title has one cell, or else no known name where a later row has one.
    header = next((at for at in named or first if _filled(records[at]) > 1), (named or first)[0])
    table = [cells for at, cells in records.items() if at >= header]
    width = len(table[0])
    fitting = sum(len(cells) == width for cells in table) / len(table)
    spaced = width > 1 and all(cell.startswith(" ") for cells in table for cell in cells[1:width] if cell)
    return CsvLayout(separator, header, spaced, (bool(named), width > 1, fitting, -header), table)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
