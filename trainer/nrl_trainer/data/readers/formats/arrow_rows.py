"""Parquet, and the Arrow files of `datasets`."""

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
from nrl_trainer.data.readers.store.normalizer import TypedRow
from nrl_trainer.data.table import Row

_FILE = b"ARROW1\0"
_STREAM = b"\xff\xff\xff\xff"
MARKS = (b"PAR1\x15", _FILE, _STREAM)
BATCH = 128  # Few, since rows may hold images.
_BATCH_BYTES = 2**28
_SHARED_BUFFERS = re.compile(r"dictionary<|_view\b")
_ROW_NUMBERS = re.compile(r"__index_level_\d+__")  # Of pandas.
_PLAIN = (str, int, float, bytes, type(None))


def rows(stream: io.BufferedReader, part: DataFile) -> Iterator[tuple[int, Row]]:
    import pyarrow

    try:
        yield from of_batches(_batches(stream, part.shown), part.shown)
    except pyarrow.ArrowException as error:
        raise part.damaged(error) from None


def of_batches(batches: Iterable[Any], shown: str) -> Iterator[tuple[int, Row]]:
    """Each with its number, negated to tell it from a line's."""
    number = 0
    for batch in batches:
        for name, count in Counter(batch.column_names).items():
            if count > 1:
                raise UserError(one_line(f"{shown}: it has the column {name} {count} times; rename all but one"))
        kept = batch.select([name for name in batch.column_names if not _ROW_NUMBERS.fullmatch(name)])
        types = dict(zip(kept.schema.names, kept.schema.types, strict=True))
        for start in range(0, len(kept), BATCH):
            _require_short_rows(kept.slice(start, BATCH), number, shown)
            try:
                some = kept.slice(start, BATCH).to_pylist()
            except (ValueError, OverflowError) as error:
                raise UserError(one_line(f"{shown}: cannot read a value after row {number}: {error}", 400)) from None
            for row in some:
                number += 1
                yield -number, TypedRow(_plain(row), types)


def _require_short_rows(batch: Any, rows_before: int, shown: str) -> None:
    """Before Python gets a copy of them."""
    if batch.get_total_buffer_size() <= limits.MAX_ROW_LENGTH or _size(batch) <= limits.MAX_ROW_LENGTH:
        return
    for at in range(len(batch)):
        if _size(batch.slice(at, 1)) > limits.MAX_ROW_LENGTH:
            raise limits.row_too_long(f"{shown}, row {rows_before + at + 1}", "bytes")


def _size(batch: Any) -> int:
    """The bytes of its rows. Arrow cannot tell those of a dictionary or a view, whose buffers all rows share."""
    return sum(column.nbytes for column in batch.columns if not _SHARED_BUFFERS.search(str(column.type)))


def _batches(stream: io.BufferedReader, shown: str) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    head = stream.peek(8)
    with ExitStack() as stack:
        file: Any = stream
        if not isinstance(stream.raw, io.FileIO):  # These are not read from front to back.
            file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, file, 2**20)
            file.seek(0)
        if head.startswith(_STREAM):
            ipc_buffers.require_short_values(file, shown, is_stream=True)
            yield from pyarrow.ipc.open_stream(file)
        elif head.startswith(_FILE):
            ipc_buffers.require_short_values(file, shown, is_stream=False)
            reader = pyarrow.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            # Every row of a batch may repeat the one long value of a dictionary.
            page_bytes = parquet_pages.largest_page(file, reader.metadata, shown)
            batch_rows = min(BATCH, max(1, _BATCH_BYTES // max(1, page_bytes)))
            yield from reader.iter_batches(batch_rows, use_threads=False)


def _plain(value: Any) -> Any:
    """What JSON has no form for becomes text."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)
