"""Reads Parquet files, and Arrow files such as those that `datasets` saves."""

import datetime
import io
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_trainer.data.readers.formats import ipc_buffers, limits, parquet_pages
from nrl_trainer.data.readers.formats.data_file import DataFile
from nrl_trainer.data.readers.formats.row_types import ArrowRow, NumberedRow

_PARQUET_MAGIC = b"PAR1\x15"
_ARROW_FILE_MAGIC = b"ARROW1\0"
_ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"
MAGIC = (_PARQUET_MAGIC, _ARROW_FILE_MAGIC, _ARROW_STREAM_MAGIC)
BATCH_ROWS = 128  # They are few, since rows may hold images.
_MAX_BATCH_BYTES = 2**28
_TYPE_WITH_SHARED_BUFFERS = re.compile(r"dictionary<|_view\b")
_PANDAS_INDEX_COLUMN = re.compile(r"__index_level_\d+__")
_PLAIN_TYPES = (str, int, float, bytes, type(None))


def read_rows(stream: io.BufferedReader, file: DataFile) -> Iterator[NumberedRow]:
    """Yields the rows of `file`, which is open as `stream`."""
    import pyarrow

    try:
        yield from rows_of_batches(_read_batches(stream, file.label), file.label)
    except pyarrow.ArrowException as error:
        raise file.damaged_error(error) from None


def rows_of_batches(batches: Iterable[Any], label: str) -> Iterator[NumberedRow]:
    """Yields the rows of Arrow's record batches or tables."""
    row_number = 0
    for batch in batches:
        for name, count in Counter(batch.column_names).items():
            if count > 1:
                raise UserError(one_line(f"{label}: it has the column {name} {count} times; rename all but one"))
        data = batch.select([name for name in batch.column_names if not _PANDAS_INDEX_COLUMN.fullmatch(name)])
        types = dict(zip(data.schema.names, data.schema.types, strict=True))
        for start in range(0, len(data), BATCH_ROWS):
            for row in _to_python(data.slice(start, BATCH_ROWS), row_number, label):
                row_number += 1
                yield -row_number, ArrowRow(_as_json_value(row), types)


def _to_python(batch: Any, rows_before: int, label: str) -> Any:
    _require_short_rows(batch, rows_before, label)  # Before Python gets a copy of them.
    try:
        return batch.to_pylist()
    except (ValueError, OverflowError) as error:
        raise UserError(one_line(f"{label}: cannot read a value after row {rows_before}: {error}", 400)) from None


def _require_short_rows(batch: Any, rows_before: int, label: str) -> None:
    if batch.get_total_buffer_size() <= limits.MAX_ROW_LENGTH or _row_bytes(batch) <= limits.MAX_ROW_LENGTH:
        return
    for index in range(len(batch)):
        if _row_bytes(batch.slice(index, 1)) > limits.MAX_ROW_LENGTH:
            raise limits.row_too_long(f"{label}, row {rows_before + index + 1}", "bytes")


def _row_bytes(batch: Any) -> int:
    """Returns the size of the rows. Arrow cannot tell that of a dictionary or a view, whose buffers all rows share."""
    return sum(column.nbytes for column in batch.columns if not _TYPE_WITH_SHARED_BUFFERS.search(str(column.type)))


def _read_batches(stream: io.BufferedReader, label: str) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    head = stream.peek(8)
    with ExitStack() as stack:
        file: Any = stream
        if not isinstance(stream.raw, io.FileIO):  # These formats need to seek, which a decompressor cannot do well.
            file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, file, 2**20)
            file.seek(0)
        if head.startswith(_ARROW_STREAM_MAGIC):
            ipc_buffers.require_short_values(file, label, is_stream=True)
            yield from pyarrow.ipc.open_stream(file)
        elif head.startswith(_ARROW_FILE_MAGIC):
            ipc_buffers.require_short_values(file, label, is_stream=False)
            reader = pyarrow.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            # Every row of a batch may repeat the one long value of a dictionary.
            page_bytes = parquet_pages.check_page_sizes(file, reader.metadata, label)
            batch_rows = min(BATCH_ROWS, max(1, _MAX_BATCH_BYTES // max(1, page_bytes)))
            yield from reader.iter_batches(batch_rows, use_threads=False)


def _as_json_value(value: Any) -> Any:
    """Turns what JSON has no form for into text, except bytes."""
    if isinstance(value, _PLAIN_TYPES):
        return value
    if isinstance(value, dict):
        return {key: _as_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json_value(item) for item in value]
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)
