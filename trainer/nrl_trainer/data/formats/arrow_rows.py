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
from nrl_trainer.data.formats.normalizer import TypedRow
from nrl_trainer.data.formats.parts import Part
from nrl_trainer.data.table import Row

_FILE, _STREAM = b"ARROW1\0", b"\xff\xff\xff\xff"
MARKS = (b"PAR1\x15", _FILE, _STREAM)
BATCH = 128  # Few, since rows may hold images.
_ROW_NUMBERS = re.compile(r"__index_level_\d+__")  # Of pandas.
_PLAIN = (str, int, float, bytes, type(None))


def rows(stream: io.BufferedReader, part: Part) -> Iterator[tuple[int, Row]]:
    import pyarrow

    try:
        yield from of_batches(_batches(stream), part.shown)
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
            try:
                some = kept.slice(start, BATCH).to_pylist()
            except (ValueError, OverflowError) as error:
                raise UserError(one_line(f"{shown}: cannot read a value after row {number}: {error}", 400)) from None
            for row in some:
                number += 1
                yield -number, TypedRow(_plain(row), types)


def _batches(stream: io.BufferedReader) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    head = stream.peek(8)
    if head.startswith(_STREAM):
        yield from pyarrow.ipc.open_stream(stream)
        return
    with ExitStack() as stack:
        file: Any = stream
        if not isinstance(stream.raw, io.FileIO):  # These are read from the end.
            file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, file)
        if head.startswith(_FILE):
            reader = pyarrow.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            yield from reader.iter_batches(BATCH, use_threads=False)


def _plain(value: Any) -> Any:
    """What JSON has no form for becomes text."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)
