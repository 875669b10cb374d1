"""Reads text as editors save it: UTF-8, UTF-16 or UTF-32, with any kind of line ending."""

import io
import json
import re
from typing import IO, TextIO

from nrl_api.errors import UserError

_MAX_READ_CHARACTERS = 2**18  # A line of a data file may be too long to hold in memory.


def reader(stream: IO[bytes], head: bytes) -> TextIO:
    """Opens `stream`, whose first bytes are `head`, as text. A read raises `UnicodeDecodeError` at a bad byte."""
    return io.TextIOWrapper(stream, json.detect_encoding(head))


def decode(data: bytes, source: str) -> str:
    """Returns the text of a whole file. `source` names the file in an error."""
    try:
        return reader(io.BytesIO(data), data).read().removeprefix("\ufeff")
    except UnicodeDecodeError:
        raise decoding_error(io.BytesIO(data), data, source) from None


def decoding_error(stream: IO[bytes], head: bytes, source: str) -> UserError:
    """Returns the error for a file that `reader` failed on. It reads `stream` from its start to find the line."""
    decoded = reader(stream, head)
    line = 1
    try:
        while piece := decoded.readline(_MAX_READ_CHARACTERS):
            line += piece.endswith("\n")
    except UnicodeDecodeError as error:
        # The decoder works on blocks, so the failed one may begin with good lines.
        valid_text = error.object[: error.start].decode(error.encoding)
        line += len(re.findall(r"\r\n?|\n", valid_text))
    encoding = "-".join(decoded.encoding.upper().split("-")[:2])
    hint = "Windows-1252 or another old encoding" if encoding == "UTF-8" else "truncated"
    return UserError(f"{source}:{line}: not valid {encoding}, so it may be {hint}; save the file as UTF-8")
