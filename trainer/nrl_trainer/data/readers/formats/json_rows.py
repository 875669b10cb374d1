"""Reads JSON objects, one to a line or in an array, however they are indented. Only a chunk of the text is held."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO, cast

from nrl_api.errors import UserError, one_line
from nrl_trainer.data.readers.formats import limits
from nrl_trainer.data.readers.formats.csv_layout import USUAL_COLUMNS
from nrl_trainer.data.readers.formats.json_extent import ObjectScanner
from nrl_trainer.data.readers.formats.row_types import NumberedRow, SpelledFloat
from nrl_trainer.data.table import Row, column_key

_CHUNK_CHARACTERS = 2**18
_LONG_ROW_CHARACTERS = 2**20  # From this length on, a row is not decoded until its end has been found.
_LONGEST_TOKEN = 12  # A fault this near the end of a chunk may be a word or an escape that goes on in the next.
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")  # Files joined with `cat` keep their byte-order marks.
_WRAPPER_KEYS = ("data", "rows", "records", "examples", "items", "instances", "train")


def read_rows(stream: TextIO, label: str) -> Iterator[NumberedRow]:
    """Yields each object that stands at the top of the file, or in an array there."""
    reader = _ObjectReader(stream, label)
    in_array = False
    is_first_row = True
    only_row: Row = {}  # It has keys while the file is one object and nothing else.
    while character := reader.peek():
        line = reader.line
        if character == "{":
            row = reader.read_object()
            only_row = row if is_first_row and not in_array else {}
            is_first_row = False
            yield line, row
        elif character == ("]" if in_array else "["):
            in_array = not in_array
            reader.skip_character()
        else:
            raise UserError(f"{label}:{line}: not a JSON object; each row must be one, as in " + '{"prompt": "…"}')
    if in_array:
        raise UserError(
            f"{label}:{reader.line}: the array has no closing ], so the file may be truncated; copy it again"
        )
    _require_no_wrapper(only_row, label)


def _require_no_wrapper(only_row: Row, label: str) -> None:
    """Refuses a file such as {"data": [...]}, which would be read as a single row."""
    if any(column_key(key) in USUAL_COLUMNS for key in only_row):
        return
    for key in _WRAPPER_KEYS:
        value = only_row.get(key)
        if isinstance(value, list) and value and isinstance(value[0], dict | list):
            raise UserError(f"{label}:1: the rows are within the key {key}; save that array alone, as by jq .{key}")


class _ObjectReader:
    """Feeds the standard decoder from a stream. Streaming ones know no lines, and refuse Python's NaN."""

    def __init__(self, stream: TextIO, label: str) -> None:
        self._stream = stream
        self._label = label
        self._decode = json.JSONDecoder(object_pairs_hook=_dict_without_repeats, parse_float=_parse_float).raw_decode
        self._buffer = ""
        self._buffer_column = 0  # The column of the file in which the buffer begins.
        self._position = 0  # In the buffer.
        self.line = 1  # The line of the file at that position.

    def peek(self) -> str:
        """Skips what stands between rows, and returns the next character. That is empty at the end of the file."""
        while True:
            gap = _BETWEEN_ROWS.match(self._buffer, self._position)
            assert gap, "it matches the empty text"
            self._advance_to(gap.end())
            if self._position < len(self._buffer) or not self._read_chunk():
                return self._buffer[self._position : self._position + 1]

    def skip_character(self) -> None:
        self._advance_to(self._position + 1)

    def read_object(self) -> Row:
        """Decodes the object that begins here, and reads on for as long as it is incomplete."""
        while True:
            try:
                row, end = self._decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                ran_out = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - _LONGEST_TOKEN
                if not (ran_out and self._read_more_of_row()):
                    raise self._syntax_error(error) from None
            except KeyError as error:
                raise UserError(one_line(f"{self._where}: the key {error.args[0]} is given twice; keep one")) from None
            except (ValueError, RecursionError):
                raise UserError(f"{self._where}: a number is too long, or the nesting too deep") from None
            else:
                self._advance_to(end)
                return cast(Row, row)

    @property
    def _where(self) -> str:
        return f"{self._label}:{self.line}"

    def _advance_to(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_chunk(self) -> bool:
        """Returns whether the file had more. What is unread at least doubles, so a row is decoded only a few times."""
        unread_length = len(self._buffer) - self._position
        return self._extend_buffer(self._stream.read(max(_CHUNK_CHARACTERS, unread_length)))

    def _read_more_of_row(self) -> bool:
        """Returns whether the file had more of the current row. A long row is read to its end, or to the limit."""
        length = len(self._buffer) - self._position
        if length < _LONG_ROW_CHARACTERS:
            return self._read_chunk()
        scanner = ObjectScanner()
        if scanner.ends_in(self._buffer[self._position :]):
            return False  # The fault is within the row, however near the end of the buffer.
        rest = limits.Utf8Buffer()
        while chunk := self._stream.read(min(_CHUNK_CHARACTERS, limits.MAX_ROW_LENGTH - length)):
            rest.add(chunk)
            length += len(chunk)
            if scanner.ends_in(chunk):
                break
            if length >= limits.MAX_ROW_LENGTH:
                raise limits.row_too_long(self._where, other_hint=', or close a " or a { that is left open')
        return self._extend_buffer(str(rest))

    def _extend_buffer(self, chunk: str) -> bool:
        """Adds a chunk to the buffer, and lets go of what has been read. Returns whether the chunk had anything."""
        if not chunk:
            return False
        self._buffer_column = self._column_of(self._position)
        self._buffer = self._buffer[self._position :] + chunk
        self._position = 0
        return True

    def _column_of(self, position: int) -> int:
        line_break = self._buffer.rfind("\n", 0, position)
        return self._buffer_column + position if line_break < 0 else position - line_break - 1

    def _syntax_error(self, error: json.JSONDecodeError) -> UserError:
        if error.msg.startswith("Unterminated") or not self._buffer[error.pos :].strip():
            return UserError(f"{self._where}: not valid JSON: the file ends within this row; it may be truncated")
        line = self.line + self._buffer.count("\n", self._position, error.pos)
        column = self._column_of(error.pos) + 1
        place = f"column {column}" if line == self.line else f"line {line}, column {column}"
        return UserError(f"{self._where}: not valid JSON at {place}: {error.msg.removesuffix(' at')}")


def _parse_float(spelling: str) -> float:
    value = float(spelling)
    if repr(value) == spelling:
        return value
    spelled = SpelledFloat(value)
    spelled.spelling = spelling
    return spelled


def _dict_without_repeats(pairs: list[tuple[str, Any]]) -> Row:
    """Raises KeyError with a key that is given twice."""
    row = dict(pairs)
    if len(row) < len(pairs):
        repeated_key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise KeyError(repeated_key)
    return row
