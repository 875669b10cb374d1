"""Reads a text file line by line. In a `.txt` file of prose, each line is a row with the one column `text`."""

from collections.abc import Iterator
from functools import partial
from typing import TextIO

from nrl_trainer.data.readers.formats import limits
from nrl_trainer.data.readers.formats.row_types import NumberedRow

_CHUNK_CHARACTERS = 2**18

NumberedLine = tuple[int, str]


def read_rows(stream: TextIO, label: str) -> Iterator[NumberedRow]:
    """Yields a row for each line that is not blank."""
    for number, line in read_lines(stream, label):
        if line.strip():
            yield number, {"text": line.rstrip()}


def read_lines(stream: TextIO, label: str) -> Iterator[NumberedLine]:
    """Yields the lines of any text file, each with its number. A line past the limit for rows is an error."""
    read_chunk = partial(stream.readline, _CHUNK_CHARACTERS)
    for number, line in enumerate(iter(read_chunk, ""), 1):
        if len(line) == _CHUNK_CHARACTERS:
            line = _finish_long_line(line, stream, f"{label}:{number}")
        yield number, line.removeprefix("\ufeff")  # Files joined with `cat` keep their byte-order marks.


def _finish_long_line(start: str, stream: TextIO, where: str) -> str:
    """Reads the rest of a line in chunks, so as to stop at the limit."""
    line = limits.Utf8Buffer()
    length = 0
    chunk = start
    while chunk:
        line.add(chunk)
        length += len(chunk.removesuffix("\n"))
        if length > limits.MAX_ROW_LENGTH:
            raise limits.row_too_long(where)
        chunk = "" if chunk.endswith("\n") else stream.readline(_CHUNK_CHARACTERS)
    return str(line)
