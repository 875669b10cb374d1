"""Rows on disk, each within reach of one read.

The file has the rows, then where each lies and came from, then a summary in JSON and that summary's length.
"""

import bisect
import hashlib
import json
import marshal
import os
import shutil
import struct
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import IO, Any, overload

from nrl_api.errors import UserError
from nrl_trainer.data.readers.store.column_stats import ColumnStats
from nrl_trainer.data.readers.store.normalizer import Normalizer
from nrl_trainer.data.table import Row, canonical_bytes, fingerprint, is_number

_PLACE = struct.Struct("<QQq")  # A row's offset, size and line.
_LENGTH = struct.Struct("<Q")
_BLOCK = 1024

Numbered = Iterable[tuple[int, Row]]


@dataclass
class Summary:
    rows: int = 0
    size: int = 0  # Of them all.
    starts: list[int] = field(default_factory=list)  # The first row of each file.
    columns: list[str] = field(default_factory=list)
    mixed: list[str] = field(default_factory=list)  # Columns of both numbers and text, which are read as text.
    spelled: list[str] = field(default_factory=list)  # Those in which a number is kept as (value, spelling).
    fingerprint: str = ""


class StoredRows(Sequence[Row]):
    def __init__(self, file: IO[bytes], summary: Summary) -> None:
        self._descriptor = os.dup(file.fileno())
        self.summary = summary
        self._unsettled = {*summary.mixed, *summary.spelled}
        weakref.finalize(self, os.close, self._descriptor)

    @classmethod
    def load(cls, file: IO[bytes]) -> "StoredRows | None":
        """None unless the file is whole."""
        with suppress(OSError, ValueError, TypeError):
            end = file.seek(-_LENGTH.size, os.SEEK_END)
            (length,) = _LENGTH.unpack(file.read())
            start = file.seek(end - length)
            summary = Summary(**json.loads(file.read(length)))
            if summary.size + summary.rows * _PLACE.size == start:
                return cls(file, summary)
        return None

    def __len__(self) -> int:
        return self.summary.rows

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        offset, size, _ = next(self._places(range(len(self))[index], 1))
        return self._row(offset, size)

    def __iter__(self) -> Iterator[Row]:
        for first in range(0, len(self), _BLOCK):
            for offset, size, _ in self._places(first, min(_BLOCK, len(self) - first)):
                yield self._row(offset, size)

    def __reduce__(self) -> str:
        raise TypeError("stored rows belong to the process that opened them")

    def file_of(self, index: int) -> int:
        return bisect.bisect_right(self.summary.starts, range(len(self))[index]) - 1

    def line_of(self, index: int) -> int:
        return int(next(self._places(range(len(self))[index], 1))[2])

    def _places(self, first: int, count: int) -> Iterator[tuple[Any, ...]]:
        offset = self.summary.size + first * _PLACE.size
        return _PLACE.iter_unpack(os.pread(self._descriptor, count * _PLACE.size, offset))

    def _row(self, offset: int, size: int) -> Row:
        row: Row = marshal.loads(os.pread(self._descriptor, size, offset))
        for column in self._unsettled:
            if isinstance(value := row.get(column), tuple):
                row[column] = value[1 if column in self.summary.mixed else 0]
            elif is_number(value) and column in self.summary.mixed:
                row[column] = repr(value) if value == value else None  # NaN is how pandas writes an empty cell.
        return row


def write(files: Iterable[tuple[str, Numbered]], out: IO[bytes]) -> StoredRows:
    """`files` are the rows of each, with the name to show."""
    summary = Summary()
    columns = ColumnStats()
    digest = hashlib.sha256()
    normalizer = Normalizer()
    with tempfile.TemporaryFile() as places:
        for shown, rows in files:
            summary.starts.append(summary.rows)
            for line, written in rows:
                if not written:
                    continue
                if summary.rows and summary.rows == summary.starts[-1]:
                    columns.require_related(written, shown)
                try:
                    record = columns.take(normalizer.normalized(written))
                    digest.update(
                        canonical_bytes(written)
                    )  # As the file has it, so that checkpoints outlast changes to ours.
                except json.JSONDecodeError as error:
                    raise UserError(f"{where(shown, line)}: a value of the type JSON is not valid: {error}") from None
                except (ValueError, RecursionError):
                    raise UserError(f"{where(shown, line)}: the nesting is too deep") from None
                places.write(_PLACE.pack(summary.size, len(record), line))
                summary.size += out.write(record)
                summary.rows += 1
        places.seek(0)
        shutil.copyfileobj(places, out)
    out.flush()
    summary.columns = list(columns.names)
    summary.spelled = sorted(columns.spelled)
    summary.mixed = sorted(columns.numbers & columns.texts)
    # Only now is it known that the spelling of such numbers counts.
    redo = (columns.spelled | columns.with_nan) & set(summary.mixed)
    summary.fingerprint = fingerprint(StoredRows(out, summary)) if redo else digest.hexdigest()
    out.write((tail := json.dumps(asdict(summary)).encode()) + _LENGTH.pack(len(tail)))
    out.flush()
    return StoredRows(out, summary)


def where(shown: str, line: int) -> str:
    return f"{shown}:{line}" if line > 0 else f"{shown}, row {-line}"
