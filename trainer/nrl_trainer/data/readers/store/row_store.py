"""Stores rows in one file, from which any row can be read without the others.

    │ records: each row, by `marshal` │ index: each row's offset, size and line │ footer, as JSON │ its length │

A memory-mapped Arrow file cannot take its place. Arrow has one type for a column, so it would change rows whose values
differ in type, keys or key order. With each row as opaque bytes it would only replace the index, and the mapped pages
would count towards the process's memory, which must not grow with the data set.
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
from nrl_trainer.data.readers.formats.row_types import NumberedRow, SpelledFloat, format_location
from nrl_trainer.data.readers.store.column_stats import ColumnStats
from nrl_trainer.data.readers.store.normalizer import RowNormalizer
from nrl_trainer.data.table import Row, canonical_bytes, fingerprint, is_number
from nrl_trainer.data.values import is_nan

_INDEX_ENTRY = struct.Struct("<QQq")  # A row's offset, size and line.
_FOOTER_LENGTH = struct.Struct("<Q")
_ENTRIES_PER_READ = 1024

FileRows = tuple[str, Iterable[NumberedRow]]  # The label of a file, and its rows.


@dataclass
class RowStoreFooter:
    """What is known of the stored rows as a whole."""

    row_count: int = 0
    record_bytes: int = 0  # The size of all records, which is also where the index begins.
    file_starts: list[int] = field(default_factory=list)  # The index of each file's first row.
    columns: list[str] = field(default_factory=list)
    mixed_columns: list[str] = field(default_factory=list)  # They have numbers and text, and are read as text.
    spelled_columns: list[str] = field(default_factory=list)  # In them, a number may be stored as (value, spelling).
    fingerprint: str = ""


class StoredRows(Sequence[Row]):
    """The rows of a store. It keeps a descriptor of its own, so the file may be closed or deleted."""

    def __init__(self, file: IO[bytes], footer: RowStoreFooter) -> None:
        self._descriptor = os.dup(file.fileno())
        self.footer = footer
        self._columns_to_convert = {*footer.mixed_columns, *footer.spelled_columns}
        weakref.finalize(self, os.close, self._descriptor)

    @classmethod
    def load(cls, file: IO[bytes]) -> "StoredRows | None":
        """Opens what `write` has written. Returns None unless the file is complete."""
        with suppress(OSError, ValueError, TypeError):
            footer_end = file.seek(-_FOOTER_LENGTH.size, os.SEEK_END)
            (footer_length,) = _FOOTER_LENGTH.unpack(file.read())
            footer_start = file.seek(footer_end - footer_length)
            footer = RowStoreFooter(**json.loads(file.read(footer_length)))
            if footer.record_bytes + footer.row_count * _INDEX_ENTRY.size == footer_start:
                return cls(file, footer)
        return None

    def __len__(self) -> int:
        return self.footer.row_count

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        offset, size, _ = next(self._read_index(self._checked(index), 1))
        return self._read_row(offset, size)

    def __iter__(self) -> Iterator[Row]:
        for first in range(0, len(self), _ENTRIES_PER_READ):
            for offset, size, _ in self._read_index(first, min(_ENTRIES_PER_READ, len(self) - first)):
                yield self._read_row(offset, size)

    def __reduce__(self) -> str:
        raise TypeError("stored rows belong to the process that opened them")

    def file_of(self, index: int) -> int:
        """Returns which of the files a row came from."""
        return bisect.bisect_right(self.footer.file_starts, self._checked(index)) - 1

    def line_of(self, index: int) -> int:
        """Returns a row's line in its file, as a `NumberedRow` has it."""
        _, _, line = next(self._read_index(self._checked(index), 1))
        return int(line)

    def _checked(self, index: int) -> int:
        """Resolves a negative index, and raises IndexError for one that is out of range."""
        return range(len(self))[index]

    def _read_index(self, first: int, count: int) -> Iterator[tuple[Any, ...]]:
        offset = self.footer.record_bytes + first * _INDEX_ENTRY.size
        return _INDEX_ENTRY.iter_unpack(os.pread(self._descriptor, count * _INDEX_ENTRY.size, offset))

    def _read_row(self, offset: int, size: int) -> Row:
        row: Row = marshal.loads(os.pread(self._descriptor, size, offset))
        for column in self._columns_to_convert:
            value = row.get(column)
            is_read_as_text = column in self.footer.mixed_columns
            if isinstance(value, tuple):
                number, spelling = value
                row[column] = spelling if is_read_as_text else number
            elif is_read_as_text and is_number(value):
                row[column] = None if is_nan(value) else repr(value)
        return row


def write(files: Iterable[FileRows], out: IO[bytes]) -> StoredRows:
    """Writes the rows of all files to `out`, and returns them as they are then stored."""
    footer = RowStoreFooter()
    stats = ColumnStats()
    normalizer = RowNormalizer()
    digest = hashlib.sha256()
    with tempfile.TemporaryFile() as index:
        for label, rows in files:
            footer.file_starts.append(footer.row_count)
            for line, row in rows:
                if not row:
                    continue
                if footer.row_count and footer.row_count == footer.file_starts[-1]:
                    stats.require_shared_column(row, label)
                try:
                    record = _serialize(stats.add(normalizer.normalize(row)))
                    # This is the row as the file has it, so that checkpoints outlast changes to the normalizer.
                    digest.update(canonical_bytes(row))
                except json.JSONDecodeError as error:
                    where = format_location(label, line)
                    raise UserError(f"{where}: a value of the type JSON is not valid: {error}") from None
                except (ValueError, RecursionError):
                    raise UserError(f"{format_location(label, line)}: the nesting is too deep") from None
                index.write(_INDEX_ENTRY.pack(footer.record_bytes, len(record), line))
                footer.record_bytes += out.write(record)
                footer.row_count += 1
        index.seek(0)
        shutil.copyfileobj(index, out)
    out.flush()

    footer.columns = list(stats.names)
    footer.spelled_columns = sorted(stats.with_spelled_floats)
    footer.mixed_columns = sorted(stats.mixed)
    if (stats.with_spelled_floats | stats.with_nan) & stats.mixed:
        # Only now is it known that these numbers are read as text, so that their spelling counts.
        footer.fingerprint = fingerprint(StoredRows(out, footer))
    else:
        footer.fingerprint = digest.hexdigest()
    footer_json = json.dumps(asdict(footer)).encode()
    out.write(footer_json + _FOOTER_LENGTH.pack(len(footer_json)))
    out.flush()
    return StoredRows(out, footer)


def _serialize(row: Row) -> bytes:
    try:
        return marshal.dumps(row)
    except ValueError:  # It takes no `SpelledFloat`. Only one that is a whole cell may need its spelling.
        spelled_cells = {
            column: (float(value), value.spelling) for column, value in row.items() if isinstance(value, SpelledFloat)
        }
        return marshal.dumps(_with_plain_floats(row) | spelled_cells)


def _with_plain_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_plain_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_plain_floats(item) for item in value]
    return float(value) if isinstance(value, SpelledFloat) else value
