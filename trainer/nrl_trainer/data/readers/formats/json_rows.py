"""JSON objects, one to a line or in an array, however they are indented. Only a piece of the text is held."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO, cast

from nrl_api.errors import UserError, one_line
from nrl_trainer.data.readers.formats import limits
from nrl_trainer.data.readers.formats.csv_layout import USUAL_NAMES
from nrl_trainer.data.readers.formats.json_extent import ObjectScanner
from nrl_trainer.data.table import Row, column_key

_PIECE = 2**18
_LONG_ROW = 2**20  # From this length on, a row is not decoded until its end has been found.
_LONGEST_TOKEN = 12  # A fault this near the end of a piece may be a word or an escape that goes on in the next.
# Files joined with `cat` keep their byte-order marks.
_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")
_WRAPPERS = ("data", "rows", "records", "examples", "items", "instances", "train")


class Spelled(float):
    """A number such as 1.50, which is to stay so if its column turns out to be text."""

    spelling: str


def rows(stream: TextIO, shown: str) -> Iterator[tuple[int, Row]]:
    """Each with the line on which it begins."""
    cursor = _Cursor(stream, shown)
    in_array = False
    alone = None
    while mark := cursor.next_mark():
        line = cursor.line
        if mark == "{":
            row = cursor.take()
            alone = row if alone is None and not in_array else {}
            yield line, row
        elif mark == ("]" if in_array else "["):
            in_array = not in_array
            cursor.move(cursor.at + 1)
        else:
            raise UserError(f"{shown}:{line}: not a JSON object; each row must be one, as in " + '{"prompt": "…"}')
    if in_array:
        raise UserError(f"{shown}:{cursor.line}: the array has no closing ], so the file may be cut off; copy it again")
    _require_unwrapped(alone or {}, shown)


def _require_unwrapped(only: Row, shown: str) -> None:
    if any(column_key(key) in USUAL_NAMES for key in only):
        return
    for key in _WRAPPERS:
        if isinstance(inner := only.get(key), list) and inner and isinstance(inner[0], dict | list):
            raise UserError(f"{shown}:1: the rows are within the key {key}; save that array alone, as by jq .{key}")


class _Cursor:
    """Around the standard decoder: streaming ones know no lines, and refuse some of what Python writes."""

    def __init__(self, stream: TextIO, shown: str) -> None:
        self._stream = stream
        self._shown = shown
        self._text = ""
        self._decode = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=_number).raw_decode
        self._column = 0  # In which the held text begins.
        self.at = 0
        self.line = 1

    def next_mark(self) -> str:
        while True:
            between = _BETWEEN.match(self._text, self.at)
            assert between
            self.move(between.end())
            if self.at < len(self._text) or not self._more():
                return self._text[self.at : self.at + 1]

    def take(self) -> Row:
        while True:
            try:
                row, end = self._decode(self._text, self.at)
            except json.JSONDecodeError as error:
                ran_out = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_TOKEN
                if not (ran_out and self._more_of_the_row()):
                    raise self._invalid(error) from None
            except KeyError as error:
                raise UserError(one_line(f"{self._where}: the key {error.args[0]} is given twice; keep one")) from None
            except (ValueError, RecursionError):
                raise UserError(f"{self._where}: a number is too long, or the nesting too deep") from None
            else:
                self.move(end)
                return cast(Row, row)

    def move(self, to: int) -> None:
        self.line += self._text.count("\n", self.at, to)
        self.at = to

    @property
    def _where(self) -> str:
        return f"{self._shown}:{self.line}"

    def _more(self) -> bool:
        return self._hold(self._stream.read(max(_PIECE, len(self._text) - self.at)))

    def _more_of_the_row(self) -> bool:
        length = len(self._text) - self.at
        if length < _LONG_ROW:
            return self._more()
        scanner = ObjectScanner()
        rest = limits.PackedText()
        if scanner.ends_in(self._text[self.at :]):  # So the fault is within the row, however near the end of the text.
            return False
        while piece := self._stream.read(min(_PIECE, limits.MAX_ROW_LENGTH - length)):
            rest.add(piece)
            length += len(piece)
            if scanner.ends_in(piece):
                break
            if length >= limits.MAX_ROW_LENGTH:
                raise limits.row_too_long(self._where, other_cause=', or close a " or a { that is left open')
        return self._hold(str(rest))

    def _hold(self, piece: str) -> bool:
        """Adds to the text that is held, and lets go of what has been read. Returns whether there was anything."""
        if not piece:
            return False
        self._text, self._column, self.at = self._text[self.at :] + piece, self._column_of(self.at), 0
        return True

    def _column_of(self, at: int) -> int:
        start = self._text.rfind("\n", 0, at)
        return self._column + at if start < 0 else at - start - 1

    def _invalid(self, error: json.JSONDecodeError) -> UserError:
        if error.msg.startswith("Unterminated") or not self._text[error.pos :].strip():
            return UserError(f"{self._where}: not valid JSON: the file ends within this row; it may be cut off")
        line = self.line + self._text.count("\n", self.at, error.pos)
        column = self._column_of(error.pos) + 1
        place = f"column {column}" if line == self.line else f"line {line}, column {column}"
        return UserError(f"{self._where}: not valid JSON at {place}: {error.msg.removesuffix(' at')}")


def _number(spelling: str) -> float:
    if repr(value := float(spelling)) == spelling:
        return value
    spelled = Spelled(value)
    spelled.spelling = spelling
    return spelled


def _without_repeats(pairs: list[tuple[str, Any]]) -> Row:
    if len(row := dict(pairs)) < len(pairs):
        raise KeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return row
