"""Reads text as editors save it."""

import codecs
import io
import json
from typing import IO, TextIO

from nrl_api.errors import UserError

_UNDECODED = "\udcff"  # No valid text has it. It stands in for bad bytes, so that their line can be counted.
codecs.register_error("nrl-mark", lambda error: (_UNDECODED, error.end))


def decode(data: bytes, source: str) -> str:
    stream = reader(io.BytesIO(data), data)
    require_decoded(content := stream.read(), stream.encoding, source, 1)
    return content.removeprefix("\ufeff")


def reader(stream: IO[bytes], head: bytes) -> TextIO:
    """UTF-8, or the UTF-16 or UTF-32 that `head` shows by a mark or by its zeros. Every line ends in a line feed."""
    return io.TextIOWrapper(stream, json.detect_encoding(head), "nrl-mark")


def require_decoded(content: str, encoding: str, source: str, first_line: int) -> None:
    """For all that comes from a `reader`."""
    if _UNDECODED in content:
        line = first_line + content.count("\n", 0, content.index(_UNDECODED))
        name = "-".join(encoding.upper().split("-")[:2])
        guess = "Windows-1252 or another old encoding" if name == "UTF-8" else "cut off"
        raise UserError(f"{source}:{line}: not valid {name}, so it may be {guess}; save the file as UTF-8")
