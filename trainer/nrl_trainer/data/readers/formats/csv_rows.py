"""CSV and TSV. Every value is text, as written."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import TextIO

from nrl_api.errors import UserError, one_line
from nrl_trainer.data.readers.formats import csv_layout, limits, text_rows
from nrl_trainer.data.readers.store.normalizer import SpacedRow
from nrl_trainer.data.table import Row, column_key

log = logging.getLogger(__name__)
_SAMPLED_LINES = 500
_SAMPLED_CHARACTERS = 2**24
_QUOTED_IN_PART = re.compile(r'"(?:[^"]|"")*+".')
_THOUSANDS = re.compile(r" *[-+]?[1-9][0-9]{0,2}(\.[0-9]{3})+ *")
_THOUSANDS_WARNING = (
    "%s:%d: %s stays as written, and rewards take 1.250 for 1.25; "
    "if the points in this file separate thousands, save it without them"
)
_QUOTING = 'put such a value in quotes, and write a quote within it as ""'


def rows(stream: TextIO, shown: str, names: Collection[str]) -> Iterator[tuple[int, Row]]:
    """Each with the line on which it begins."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_LENGTH))
    lines = text_rows.lines(stream, shown)
    sample = _sample(lines)
    if not (found := csv_layout.find([line[:_SAMPLED_CHARACTERS] for _, line in sample], names, shown)):
        if any(line.strip(",;|\t\n ") for _, line in lines):
            raise UserError(f"{shown}:1: there is no header in the first {_SAMPLED_LINES} lines; remove the blank ones")
        return
    if found.above:
        log.info("%s: the header is on line %d", shown, found.above + 1)
    records = _records(chain(sample[found.above :], lines), found, shown)
    if not (first := next(records, None)):
        return
    header = _header(first[1], f"{shown}:{first[0]}")
    again = [column_key(name) for name in header]
    whole = all(header)
    row_type = SpacedRow if found.spaced_but_for_quotes else dict
    may_have_thousands = found.separator == ";"  # Spreadsheets write that where the decimal mark is a comma.
    for line, cells in records:
        if may_have_thousands and (value := next(filter(_THOUSANDS.fullmatch, cells), None)):
            may_have_thousands = False
            log.warning(_THOUSANDS_WARNING, shown, line, value.strip())
        if len(header) > 1 and column_key(cells[0]) == again[0] and [column_key(cell) for cell in cells] == again:
            continue  # Where files were joined.
        if not (whole and len(cells) == len(header)):
            _require_fit(cells, header, f"{shown}:{line}", found.separator)
        yield line, row_type({name: cell for name, cell in zip(header, cells, strict=False) if name})


def _sample(lines: Iterator[tuple[int, str]]) -> list[tuple[int, str]]:
    """The first lines, which show the layout."""
    sample = []
    length = 0
    for number, line in islice(lines, _SAMPLED_LINES):
        sample.append((number, line))
        length += len(line)
        if length > _SAMPLED_CHARACTERS:
            break
    return sample


def _lines_of_a_row(first: str, lines: Iterator[tuple[int, str]], where: str) -> Iterator[str]:
    """As many as the reader asks for, up to the limits. A quote that is never closed would take the whole file."""
    yield first
    length = len(first)
    other_cause = ", or close a quote that is left open"
    for count, (_, line) in enumerate(lines, 2):
        length += len(line)
        if length > limits.MAX_ROW_LENGTH:
            raise limits.row_too_long(where, other_cause=other_cause)
        if count > limits.MAX_ROW_LINES:
            raise UserError(f"{where}: a row may have at most {limits.MAX_ROW_LINES:,} lines; shorten it{other_cause}")
        yield line


def _records(
    lines: Iterator[tuple[int, str]], found: csv_layout.CsvLayout, shown: str
) -> Iterator[tuple[int, list[str]]]:
    """Those that are not blank."""
    for number, line in lines:
        cells = line.removesuffix("\n").split(found.separator)
        # Many who write tabs know no quoting, and then a value may begin with a quotation.
        if found.spaced or ('"' in line and not (found.separator == "\t" and any(map(_QUOTED_IN_PART.match, cells)))):
            rest = _lines_of_a_row(line, lines, f"{shown}:{number}")
            try:
                cells = next(csv.reader(rest, delimiter=found.separator, skipinitialspace=found.spaced, strict=True))
            except csv.Error as error:
                fault = "is followed by more text" if "expected after" in str(error) else "is never closed"
                raise UserError(f"{shown}:{number}: a quoted value {fault}; {_QUOTING}") from None
        if any(map(str.strip, cells)):
            yield number, cells


def _header(cells: list[str], where: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    name, count = Counter(column_key(name) for name in names if name).most_common(1)[0]
    if count > 1:
        raise UserError(one_line(f"{where}: the header has the column {name} {count} times; rename all but one", 400))
    return names


def _require_fit(cells: list[str], header: list[str], where: str, separator: str) -> None:
    width = max(at for at, name in enumerate(header, 1) if name)
    if len(cells) < width:
        raise UserError(
            f"{where}: this row has {len(cells)} of the header's {width} values; add the others, "
            f"or if a value has a line break, {_QUOTING}"
        )
    for at, cell in enumerate(cells):
        is_row_number = at == 0 and cell.isdigit()  # As pandas and R write them.
        if cell.strip() and not (at < width and (header[at] or is_row_number)):
            raise UserError(
                f"{where}: column {at + 1} has a value, but no name in the header; name it, "
                f"or if a value has {separator!r} in it, {_QUOTING}"
            )
