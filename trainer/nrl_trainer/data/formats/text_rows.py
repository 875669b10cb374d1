"""A `.txt` file of prose. Each line that is not blank is a row with the one column `text`."""

from collections.abc import Iterator
from typing import TextIO

from nrl_api import text
from nrl_trainer.data.table import Row


def rows(stream: TextIO, shown: str) -> Iterator[tuple[int, Row]]:
    for number, line in lines(stream, shown):
        if line.strip():
            yield number, {"text": line.rstrip()}


def lines(stream: TextIO, shown: str) -> Iterator[tuple[int, str]]:
    """The lines of any text file, each with its number."""
    for number, line in enumerate(stream, 1):
        text.require_decoded(line, stream.encoding, shown, number)
        yield number, line.removeprefix("\ufeff")
