"""Tells a file's format from its first bytes, and reads it."""

import io
import re
from collections.abc import Collection, Generator

from nrl_api import text
from nrl_api.errors import UserError
from nrl_trainer.data.readers.formats import arrow_rows, csv_layout, csv_rows, json_rows, text_rows
from nrl_trainer.data.readers.formats.data_file import HEAD, DataFile, require_readable
from nrl_trainer.data.table import Row

# Not a title such as "[Draft] sums". The last form is JSON under a stray line, which its reader will name.
_JSON = re.compile(r'[\s\ufeff]*(\{|\[\s*([\[\]{"]|$)|[^\t\n]*\n\s*(\{"\w|\[\n\s*\{))')
_CONTROL = re.compile(r"[\x00-\x08]")


def rows(part: DataFile, names: Collection[str]) -> Generator[tuple[int, Row], None, None]:
    """Each with its line, or where there are no lines its negated number. `names` help to find a header."""
    with part.open() as stream:
        head = stream.peek(HEAD)
        require_readable(head, part.shown)
        if head.startswith(arrow_rows.MARKS):
            yield from arrow_rows.rows(stream, part)
            return
        decoded = text.reader(stream, head)
        start = head.decode(decoded.encoding, "replace")
        try:
            if _JSON.match(start):
                yield from json_rows.rows(decoded, part.shown)
            elif _CONTROL.search(start.partition("\n")[0]):
                raise UserError(f"{part.shown}:1: this is neither text nor Parquet; save it as JSONL or CSV, in UTF-8")
            elif _is_prose(part, start, names):
                yield from text_rows.rows(decoded, part.shown)
            else:
                yield from csv_rows.rows(decoded, part.shown, names)
        except UnicodeDecodeError:
            with part.open() as from_the_start:
                raise text.decoding_error(from_the_start, head, part.shown) from None


def is_prose(part: DataFile, names: Collection[str]) -> bool:
    with part.open() as stream:
        head = stream.peek(HEAD)
        start = head.decode(text.reader(stream, head).encoding, "replace")
    return not head.startswith(arrow_rows.MARKS) and not _JSON.match(start) and _is_prose(part, start, names)


def _is_prose(part: DataFile, start: str, names: Collection[str]) -> bool:
    """A table has no mark of its own, so here the suffix counts too."""
    lines = io.StringIO(start.removeprefix("\ufeff"), newline=None).readlines()
    return part.is_txt and not csv_layout.has_header(lines, names)
