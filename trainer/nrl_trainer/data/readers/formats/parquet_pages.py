"""Looks at the sizes of a Parquet file's pages, each of which pyarrow unpacks whole. It does not tell them itself."""

import io
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple

from nrl_api.errors import UserError
from nrl_trainer.data.readers.formats import limits

MAX_PAGE_BYTES = 2**28  # For a page that is packed more tightly than the next line says. Images are not.
MAX_PACKING_RATIO = 16
_SMALL_CHUNK_BYTES = 2**21
_VALUE_BYTES = 8  # What Python needs at least for each item of a list, however tightly the file has packed it.
# The types of Thrift's compact protocol that a page's header has, and the numbers of its fields.
_TRUE = 1
_FALSE = 2
_INTEGERS = (4, 5, 6)
_BINARY = 8
_STRUCT = 12
_UNPACKED_SIZE = 2
_STORED_SIZE = 3
_DATA_PAGE = 5
_DICTIONARY_PAGE = 7
_DATA_PAGE_V2 = 8
_VALUES = 1


class _Page(NamedTuple):
    unpacked_bytes: int
    stored_bytes: int


def largest_page(file: IO[bytes], metadata: Any, shown: str) -> int:
    """The most bytes that a page unpacks to, if that is worth knowing. Refuses a file that is past a limit."""
    largest = 0
    rows_before = 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        where = f"{shown}, rows {rows_before + 1} to {rows_before + group.num_rows}"
        rows_before += group.num_rows
        for chunk in map(group.column, range(group.num_columns)):
            size = max(chunk.total_uncompressed_size, _VALUE_BYTES * chunk.num_values)
            if size <= _SMALL_CHUNK_BYTES:
                continue
            if size / max(1, group.num_rows) > limits.MAX_ROW_LENGTH:
                raise limits.row_too_long(where, "bytes")
            for page in _pages(file, chunk):
                if page.unpacked_bytes > max(MAX_PAGE_BYTES, MAX_PACKING_RATIO * page.stored_bytes):
                    raise UserError(
                        f"{where}: a page of the column {chunk.path_in_schema} unpacks from {page.stored_bytes:,} to "
                        f"{page.unpacked_bytes:,} bytes, and the limit is {MAX_PAGE_BYTES:,}; remove the longest rows, "
                        "or write smaller pages, as pyarrow does with write_batch_size=1"
                    )
                largest = max(largest, page.unpacked_bytes)
    return largest


def _pages(file: IO[bytes], chunk: Any) -> Iterator[_Page]:
    """Those of a column chunk, up to a header that makes no sense. pyarrow will name that fault."""
    start = min(filter(None, [chunk.dictionary_page_offset, chunk.data_page_offset]), default=0)
    position = start
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        while position < start + chunk.total_compressed_size:
            file.seek(position)
            header = _struct(file)
            if header[_STORED_SIZE] < 0:
                return
            position = file.tell() + header[_STORED_SIZE]
            kind = header.get(_DATA_PAGE) or header.get(_DATA_PAGE_V2) or header[_DICTIONARY_PAGE]
            yield _Page(max(header[_UNPACKED_SIZE], _VALUE_BYTES * kind[_VALUES]), header[_STORED_SIZE])


def _struct(file: IO[bytes]) -> dict[int, Any]:
    """The integers and the structs within a struct of Thrift's compact protocol, by the numbers of their fields."""
    fields: dict[int, Any] = {}
    number = 0
    while mark := file.read(1)[0]:
        step, kind = divmod(mark, 16)
        number = number + step if step else _signed(file)
        if kind in _INTEGERS:
            fields[number] = _signed(file)
        elif kind == _STRUCT:
            fields[number] = _struct(file)
        elif kind == _BINARY:
            file.seek(_unsigned(file), io.SEEK_CUR)
        elif kind not in (_TRUE, _FALSE):
            raise ValueError("no page header has such a field")
    return fields


def _signed(file: IO[bytes]) -> int:
    zigzag = _unsigned(file)
    return (zigzag >> 1) ^ -(zigzag & 1)


def _unsigned(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 63, 7):
        byte = file.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("the number is too long")
