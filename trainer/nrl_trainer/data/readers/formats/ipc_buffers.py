"""Finds a value past the limit in an Arrow file, before pyarrow reads and unpacks the whole batch that has it.

A column of text or bytes is one buffer with all values, after a buffer with their offsets. So only that is unpacked.
"""

import mmap
import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import IO, Any

from nrl_trainer.data.readers.formats import limits

_FILE_MARK_BYTES = 8
_PADDING_BYTES = 64
_CODECS = ("lz4", "zstd")
# The numbers of fields in Arrow's Message.fbs.
_HEADER = 2
_DICTIONARY_DATA = 1
_BUFFERS = 2
_COMPRESSION = 3
_CODEC = 0


def require_short_values(file: IO[bytes], shown: str, *, is_stream: bool) -> None:
    import pyarrow

    # pyarrow will name the fault of a file that makes no sense. One that cannot be mapped is checked as it is read.
    with suppress(pyarrow.ArrowException, OSError, ValueError, LookupError, struct.error):
        mapped = pyarrow.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        for message in pyarrow.ipc.MessageReader.open_stream(mapped[0 if is_stream else _FILE_MARK_BYTES :]):
            if message.type != "schema" and any(size > limits.MAX_ROW_LENGTH for size in _longest_values(message)):
                raise limits.row_too_long(shown, "bytes")


def _longest_values(message: Any) -> Iterator[int]:
    """The bytes of the longest value in each buffer that is large enough to be looked at."""
    import numpy
    import pyarrow

    root = _Table(message.metadata.to_pybytes(), 0)
    batch = root.table(_HEADER).table(_DICTIONARY_DATA) if message.type == "dictionary" else root.table(_HEADER)
    codec = _CODECS[batch.table(_COMPRESSION).byte(_CODEC)] if batch.has(_COMPRESSION) else None

    def unpacked_size(buffer: Any) -> int:
        """A packed buffer begins with it, or with -1 if packing did not pay."""
        return max(struct.unpack_from("<q", buffer)[0], len(buffer) - 8) if codec and len(buffer) else len(buffer)

    def unpacked(buffer: Any) -> Any:
        if not codec:
            return buffer
        (size,) = struct.unpack_from("<q", buffer)
        return buffer[8:] if size < 0 else pyarrow.decompress(buffer[8:], size, codec)

    buffers = [message.body[start : start + length] for start, length in batch.pairs(_BUFFERS)]
    for before, values in pairwise(buffers):
        size = unpacked_size(values)
        if size <= limits.MAX_ROW_LENGTH or not 0 < unpacked_size(before) <= limits.MAX_ROW_LENGTH:
            continue
        data = unpacked(before)
        for width in (4, 8):
            offsets = numpy.frombuffer(data, f"<i{width}", len(data) // width)
            if offsets.size > 1 and abs(size - int(offsets[-1])) <= _PADDING_BYTES:  # Or these are no offsets.
                lengths = numpy.diff(offsets)
                if lengths.min() >= 0:
                    yield int(lengths.max())


class _Table:
    """A table of FlatBuffers, in which Arrow describes a batch."""

    def __init__(self, data: bytes, reference: int) -> None:
        self._data = data
        self._start = reference + self._number("<I", reference)
        self._fields = self._start - self._number("<i", self._start)

    def has(self, field: int) -> bool:
        return bool(self._offset(field))

    def byte(self, field: int) -> int:
        return self._data[self._start + self._offset(field)] if self.has(field) else 0

    def table(self, field: int) -> "_Table":
        return _Table(self._data, self._start + self._offset(field))

    def pairs(self, field: int) -> list[tuple[int, int]]:
        """A vector of structs that have two 64-bit integers."""
        reference = self._start + self._offset(field)
        vector = reference + self._number("<I", reference)
        return list(struct.iter_unpack("<qq", self._data[vector + 4 :][: 16 * self._number("<I", vector)]))

    def _offset(self, field: int) -> int:
        entry = 4 + 2 * field
        return self._number("<H", self._fields + entry) if entry < self._number("<H", self._fields) else 0

    def _number(self, form: str, position: int) -> int:
        return int(struct.unpack_from(form, self._data, position)[0])
