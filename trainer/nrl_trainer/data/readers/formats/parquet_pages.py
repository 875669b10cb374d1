"""Checks the sizes of a Parquet file's pages, each of which pyarrow decompresses whole.

pyarrow does not tell those sizes, so this reads the pages' Thrift headers itself.
"""

import io
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple

from nrl_api.errors import UserError
from nrl_trainer.data.readers.formats import limits

MAX_PAGE_BYTES = 2**28  # It holds only for a page that is compressed past the next ratio. Images are not.
MAX_COMPRESSION_RATIO = 16
_SMALL_CHUNK_BYTES = 2**21  # The pages of a column chunk up to this size are not looked at.
_MIN_VALUE_BYTES = 8  # Python needs this much for each item of a list, however tightly the file has encoded it.
# These are the types of Thrift's compact protocol that a page's header has.
_TRUE_TYPE = 1
_FALSE_TYPE = 2
_INTEGER_TYPES = (4, 5, 6)
_BINARY_TYPE = 8
_STRUCT_TYPE = 12
# These are the numbers of fields in parquet.thrift.
_UNCOMPRESSED_SIZE_FIELD = 2
_COMPRESSED_SIZE_FIELD = 3
_DATA_PAGE_FIELD = 5
_DICTIONARY_PAGE_FIELD = 7
_DATA_PAGE_V2_FIELD = 8
_NUM_VALUES_FIELD = 1


class _Page(NamedTuple):
    decoded_bytes: int
    stored_bytes: int


def check_page_sizes(file: IO[bytes], metadata: Any, label: str) -> int:
    """Refuses a file that is past a limit. Returns the decoded size of its largest page, or 0 if all are small."""
    largest = 0
    rows_before = 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        where = f"{label}, rows {rows_before + 1} to {rows_before + group.num_rows}"
        rows_before += group.num_rows
        for chunk in map(group.column, range(group.num_columns)):
            chunk_bytes = max(chunk.total_uncompressed_size, _MIN_VALUE_BYTES * chunk.num_values)
            if chunk_bytes <= _SMALL_CHUNK_BYTES:
                continue
            if chunk_bytes / max(1, group.num_rows) > limits.MAX_ROW_LENGTH:
                raise limits.row_too_long(where, "bytes")
            for page in _read_pages(file, chunk):
                if page.decoded_bytes > max(MAX_PAGE_BYTES, MAX_COMPRESSION_RATIO * page.stored_bytes):
                    raise UserError(
                        f"{where}: a page of the column {chunk.path_in_schema} unpacks from {page.stored_bytes:,} to "
                        f"{page.decoded_bytes:,} bytes, and the limit is {MAX_PAGE_BYTES:,}; remove the longest rows, "
                        "or write smaller pages, as pyarrow does with write_batch_size=1"
                    )
                largest = max(largest, page.decoded_bytes)
    return largest


def _read_pages(file: IO[bytes], chunk: Any) -> Iterator[_Page]:
    """Yields the pages of a column chunk, up to a header that makes no sense. pyarrow will name that fault."""
    start = min(filter(None, [chunk.dictionary_page_offset, chunk.data_page_offset]), default=0)
    position = start
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        while position < start + chunk.total_compressed_size:
            file.seek(position)
            header = _read_struct(file)
            stored_bytes = header[_COMPRESSED_SIZE_FIELD]
            if stored_bytes < 0:
                return
            position = file.tell() + stored_bytes
            details = header.get(_DATA_PAGE_FIELD) or header.get(_DATA_PAGE_V2_FIELD) or header[_DICTIONARY_PAGE_FIELD]
            decoded_bytes = max(header[_UNCOMPRESSED_SIZE_FIELD], _MIN_VALUE_BYTES * details[_NUM_VALUES_FIELD])
            yield _Page(decoded_bytes, stored_bytes)


def _read_struct(file: IO[bytes]) -> dict[int, Any]:
    """Returns the integers and the structs within a struct of Thrift's compact protocol, by their fields' numbers."""
    fields: dict[int, Any] = {}
    number = 0
    while field_header := file.read(1)[0]:
        number_delta, field_type = divmod(field_header, 16)
        number = number + number_delta if number_delta else _read_zigzag(file)
        if field_type in _INTEGER_TYPES:
            fields[number] = _read_zigzag(file)
        elif field_type == _STRUCT_TYPE:
            fields[number] = _read_struct(file)
        elif field_type == _BINARY_TYPE:
            file.seek(_read_varint(file), io.SEEK_CUR)
        elif field_type not in (_TRUE_TYPE, _FALSE_TYPE):
            raise ValueError("no page header has such a field")
    return fields


def _read_zigzag(file: IO[bytes]) -> int:
    zigzag = _read_varint(file)
    return (zigzag >> 1) ^ -(zigzag & 1)


def _read_varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 63, 7):
        byte = file.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("the number is too long")
