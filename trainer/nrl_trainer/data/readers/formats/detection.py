"""Tells a file's format from its first bytes, and hands the file to that format's reader."""

import io
import re
from collections.abc import Collection, Generator

from nrl_api import text
from nrl_api.errors import UserError
from nrl_trainer.data.readers.formats import arrow_rows, csv_layout, csv_rows, json_rows, text_rows
from nrl_trainer.data.readers.formats.data_file import HEAD_BYTES, DataFile
from nrl_trainer.data.readers.formats.row_types import NumberedRow

# A title such as "[Draft] sums" is no JSON. The last form is JSON under a stray line, which its reader will name.
_JSON_START = re.compile(r'[\s\ufeff]*(\{|\[\s*([\[\]{"]|$)|[^\t\n]*\n\s*(\{"\w|\[\n\s*\{))')
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08]")
# These are often given in place of the data, and begin with text that would pass for a table.
_MISTAKEN_FOR_DATA = {
    rb"version https://git-lfs": "a Git LFS pointer, and not the data; run git lfs pull",
    rb".{257}ustar[\x00 ]": "a tar archive; unpack it, and name the folder",
    rb"```": "a Markdown code block; remove the lines of ``` around the rows",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|\?xml)": "a web page or XML; download the raw file of rows",
}


def read_rows(file: DataFile, expected_columns: Collection[str]) -> Generator[NumberedRow, None, None]:
    """Yields the rows of a file in any format. `expected_columns` help to find a table's header."""
    with file.open() as stream:
        head = stream.peek(HEAD_BYTES)
        for pattern, description in _MISTAKEN_FOR_DATA.items():
            if re.match(pattern, head, re.DOTALL):
                raise UserError(f"{file.label}: this is {description}")
        if head.startswith(arrow_rows.MAGIC):
            yield from arrow_rows.read_rows(stream, file)
            return
        text_stream = text.reader(stream, head)
        head_text = head.decode(text_stream.encoding, "replace")
        try:
            if _JSON_START.match(head_text):
                yield from json_rows.read_rows(text_stream, file.label)
            elif _CONTROL_CHARACTER.search(head_text.partition("\n")[0]):
                raise UserError(
                    f"{file.label}:1: this is neither text nor Parquet; unpack it if it is an archive, "
                    "or else export it as JSONL or CSV, in UTF-8"
                )
            elif _is_txt_without_header(file, head_text, expected_columns):
                yield from text_rows.read_rows(text_stream, file.label)
            else:
                yield from csv_rows.read_rows(text_stream, file.label, expected_columns)
        except UnicodeDecodeError:
            with file.open() as reopened:
                raise text.decoding_error(reopened, head, file.label) from None


def is_prose(file: DataFile, expected_columns: Collection[str]) -> bool:
    """Whether the file would be read as prose, with a row for each line."""
    with file.open() as stream:
        head = stream.peek(HEAD_BYTES)
        head_text = head.decode(text.reader(stream, head).encoding, "replace")
    if head.startswith(arrow_rows.MAGIC) or _JSON_START.match(head_text):
        return False
    return _is_txt_without_header(file, head_text, expected_columns)


def _is_txt_without_header(file: DataFile, head_text: str, expected_columns: Collection[str]) -> bool:
    """Tells prose from a table. A table has no magic bytes, so here the suffix counts too."""
    lines = io.StringIO(head_text.removeprefix("\ufeff"), newline=None).readlines()
    return file.is_txt and not csv_layout.has_header(lines, expected_columns)
