"""Reads CSV and TSV. Every value stays text, as written, where pandas and `datasets` would turn 007 into 7."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import TextIO

from nrl_api.errors import UserError, one_line
from nrl_trainer.data.readers.formats import limits, text_rows
from nrl_trainer.data.readers.formats.csv_layout import CsvLayout, find_layout
from nrl_trainer.data.readers.formats.row_types import NumberedRow, SpacedRow
from nrl_trainer.data.readers.formats.text_rows import NumberedLine
from nrl_trainer.data.table import column_key

log = logging.getLogger(__name__)
_SAMPLED_LINES = 500
_SAMPLED_CHARACTERS = 2**24
_PARTLY_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+".')
_POINTS_BETWEEN_THOUSANDS = re.compile(r" *[-+]?[1-9][0-9]{0,2}(\.[0-9]{3})+ *")
_THOUSANDS_WARNING = (
    "%s:%d: %s stays as written, and rewards take 1.250 for 1.25; "
    "if the points in this file separate thousands, save it without them"
)
_QUOTING_HINT = 'put such a value in quotes, and write a quote within it as ""'


def read_rows(stream: TextIO, label: str, expected_columns: Collection[str]) -> Iterator[NumberedRow]:
    """Yields the rows under the header. `expected_columns` help to find that."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_LENGTH))
    lines = text_rows.read_lines(stream, label)
    sample = _take_sample(lines)
    layout = find_layout([line[:_SAMPLED_CHARACTERS] for _, line in sample], expected_columns, label)
    if not layout:
        if any(line.strip(",;|\t\n ") for _, line in lines):
            raise UserError(f"{label}:1: there is no header in the first {_SAMPLED_LINES} lines; remove the blank ones")
        return
    if layout.title_lines:
        log.info("%s: the header is on line %d", label, layout.title_lines + 1)
    records = _read_records(chain(sample[layout.title_lines :], lines), layout, label)
    yield from _rows_under_header(records, layout, label)


def _take_sample(lines: Iterator[NumberedLine]) -> list[NumberedLine]:
    """Takes the first lines, which show the layout."""
    sample = []
    length = 0
    for number, line in islice(lines, _SAMPLED_LINES):
        sample.append((number, line))
        length += len(line)
        if length > _SAMPLED_CHARACTERS:
            break
    return sample


def _rows_under_header(
    records: Iterator[tuple[int, list[str]]], layout: CsvLayout, label: str
) -> Iterator[NumberedRow]:
    first_record = next(records, None)
    if not first_record:
        return
    header_line, header_cells = first_record
    header = _parse_header(header_cells, f"{label}:{header_line}")
    header_keys = list(map(column_key, header))
    all_columns_are_named = all(header)
    row_type = SpacedRow if layout.is_spaced_except_before_quotes else dict
    warns_of_thousands = layout.separator == ";"  # Spreadsheets write that where the decimal mark is a comma.

    for line, cells in records:
        if warns_of_thousands and (number := next(filter(_POINTS_BETWEEN_THOUSANDS.fullmatch, cells), None)):
            warns_of_thousands = False
            log.warning(_THOUSANDS_WARNING, label, line, number.strip())
        if len(header) > 1 and column_key(cells[0]) == header_keys[0] and list(map(column_key, cells)) == header_keys:
            continue  # The header comes again where files were joined.
        if not all_columns_are_named or len(cells) != len(header):
            _require_cells_fit_header(cells, header, f"{label}:{line}", layout.separator)
        yield line, row_type({name: cell for name, cell in zip(header, cells, strict=False) if name})


def _read_records(lines: Iterator[NumberedLine], layout: CsvLayout, label: str) -> Iterator[tuple[int, list[str]]]:
    """Yields the cells of each record that is not blank, with the line on which it begins."""
    for number, line in lines:
        cells = line.removesuffix("\n").split(layout.separator)
        has_quoting = '"' in line
        # Many who write tabs know no quoting, and then a value may begin with a quotation.
        if has_quoting and layout.separator == "\t" and any(map(_PARTLY_QUOTED_CELL.match, cells)):
            has_quoting = False
        if has_quoting or layout.is_spaced:
            cells = _parse_record(line, lines, layout, f"{label}:{number}")
        if any(map(str.strip, cells)):
            yield number, cells


def _parse_record(first_line: str, later_lines: Iterator[NumberedLine], layout: CsvLayout, where: str) -> list[str]:
    """Returns the cells of a record, which takes further lines if a quoted value has line breaks."""
    lines = _lines_within_limits(first_line, later_lines, where)
    try:
        return next(csv.reader(lines, delimiter=layout.separator, skipinitialspace=layout.is_spaced, strict=True))
    except csv.Error as error:
        fault = "is followed by more text" if "expected after" in str(error) else "is never closed"
        raise UserError(f"{where}: a quoted value {fault}; {_QUOTING_HINT}") from None


def _lines_within_limits(first_line: str, later_lines: Iterator[NumberedLine], where: str) -> Iterator[str]:
    """Yields the lines of one record, up to the limits. A quote that is never closed would take the whole file."""
    yield first_line
    length = len(first_line)
    other_hint = ", or close a quote that is left open"
    for count, (_, line) in enumerate(later_lines, 2):
        length += len(line)
        if length > limits.MAX_ROW_LENGTH:
            raise limits.row_too_long(where, other_hint=other_hint)
        if count > limits.MAX_ROW_LINES:
            raise UserError(f"{where}: a row may have at most {limits.MAX_ROW_LINES:,} lines; shorten it{other_hint}")
        yield line


def _parse_header(cells: list[str], where: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    name, count = Counter(column_key(name) for name in names if name).most_common(1)[0]
    if count > 1:
        raise UserError(one_line(f"{where}: the header has the column {name} {count} times; rename all but one", 400))
    return names


def _require_cells_fit_header(cells: list[str], header: list[str], where: str, separator: str) -> None:
    """Every named column needs a cell, and every value a named column."""
    width = max(number for number, name in enumerate(header, 1) if name)
    if len(cells) < width:
        raise UserError(
            f"{where}: this row has {len(cells)} of the header's {width} values; add the others, "
            f"or if a value has a line break, {_QUOTING_HINT}"
        )
    for index, cell in enumerate(cells):
        has_name = index < width and header[index]
        is_row_number = index == 0 and cell.isdigit()  # As pandas and R write them.
        if cell.strip() and not has_name and not is_row_number:
            raise UserError(
                f"{where}: column {index + 1} has a value, but no name in the header; name it, "
                f"or if a value has {separator!r} in it, {_QUOTING_HINT}"
            )
