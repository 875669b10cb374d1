"""A `.txt` file of prose. Each line that is not blank is a row with the one column `text`."""

from collections.abc import Iterator
from functools import partial
from typing import TextIO

from nrl_trainer.data.readers.formats import limits
from nrl_trainer.data.table import Row

_PIECE = 2**18


def rows(stream: TextIO, shown: str) -> Iterator[tuple[int, Row]]:
    for number, line in lines(stream, shown):
        if line.strip():
            yield number, {"text": line.rstrip()}


def lines(stream: TextIO, shown: str) -> Iterator[tuple[int, str]]:
    """The lines of any text file, each with its number."""
    for number, line in enumerate(iter(partial(stream.readline, _PIECE), ""), 1):
        if len(line) == _PIECE:
            line = _whole_line(line, stream, f"{shown}:{number}")
        yield number, line.removeprefix("\ufeff")


def _whole_line(start: str, stream: TextIO, where: str) -> str:
    """Reads on in pieces, so as to stop at the limit."""
    line = limits.PackedText()
    length = 0
    piece = start
    while piece:
        line.add(piece)
        length += len(piece.removesuffix("\n"))
        if length > limits.MAX_ROW_LENGTH:
            raise limits.row_too_long(where)
        piece = "" if piece.endswith("\n") else stream.readline(_PIECE)
    return str(line)
