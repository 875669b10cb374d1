"""Finds a value past the limit in an Arrow file, before pyarrow reads and decompresses the whole batch that has it.

pyarrow does not tell a batch's buffers without loading them, so this reads the batch's FlatBuffers header itself. A
column of text or bytes is one buffer with all values, after a buffer with their offsets. Only the offsets are
decompressed.
"""

import mmap
import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import IO, Any

from nrl_trainer.data.readers.formats import limits

_FILE_MAGIC_BYTES = 8
_PADDING_BYTES = 64
_CODECS = ("lz4", "zstd")
_SIZE_PREFIX = struct.Struct("<q")  # A compressed buffer begins with its plain size, or -1 if compression did not pay.
# These are the numbers of fields in Arrow's Message.fbs.
_HEADER_FIELD = 2
_DICTIONARY_DATA_FIELD = 1
_BUFFERS_FIELD = 2
_COMPRESSION_FIELD = 3
_CODEC_FIELD = 0


def require_short_values(file: IO[bytes], label: str, *, is_stream: bool) -> None:
    """Refuses a file in which one value is longer than a row may be."""
    import pyarrow

    # pyarrow will name the fault of a file that makes no sense. One that cannot be mapped is checked as it is read.
    with suppress(pyarrow.ArrowException, OSError, ValueError, LookupError, struct.error):
        mapped = pyarrow.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        start = 0 if is_stream else _FILE_MAGIC_BYTES
        for message in pyarrow.ipc.MessageReader.open_stream(mapped[start:]):
            if message.type != "schema" and any(size > limits.MAX_ROW_LENGTH for size in _longest_values(message)):
                raise limits.row_too_long(label, "bytes")


def _longest_values(message: Any) -> Iterator[int]:
    """Yields the bytes of the longest value in each buffer that is large enough to hold one past the limit."""
    import numpy

    batch = _FlatBuffersTable(message.metadata.to_pybytes(), 0).table(_HEADER_FIELD)
    if message.type == "dictionary":
        batch = batch.table(_DICTIONARY_DATA_FIELD)
    codec = _CODECS[batch.table(_COMPRESSION_FIELD).byte(_CODEC_FIELD)] if batch.has(_COMPRESSION_FIELD) else None

    buffers = [message.body[start : start + length] for start, length in batch.integer_pairs(_BUFFERS_FIELD)]
    for offsets_buffer, values_buffer in pairwise(buffers):
        values_bytes = _plain_size(values_buffer, codec)
        if values_bytes <= limits.MAX_ROW_LENGTH or not 0 < _plain_size(offsets_buffer, codec) <= limits.MAX_ROW_LENGTH:
            continue
        data = _decompress(offsets_buffer, codec)
        for width in (4, 8):
            offsets = numpy.frombuffer(data, f"<i{width}", len(data) // width)
            # The buffer may be of any other kind, but offsets end where the values do, and never fall.
            if offsets.size > 1 and abs(values_bytes - int(offsets[-1])) <= _PADDING_BYTES:
                lengths = numpy.diff(offsets)
                if lengths.min() >= 0:
                    yield int(lengths.max())


def _plain_size(buffer: Any, codec: str | None) -> int:
    if not codec or not len(buffer):
        return len(buffer)
    (size,) = _SIZE_PREFIX.unpack_from(buffer)
    return max(int(size), len(buffer) - _SIZE_PREFIX.size)


def _decompress(buffer: Any, codec: str | None) -> Any:
    import pyarrow

    if not codec:
        return buffer
    (size,) = _SIZE_PREFIX.unpack_from(buffer)
    body = buffer[_SIZE_PREFIX.size :]
    return body if size < 0 else pyarrow.decompress(body, size, codec)


class _FlatBuffersTable:
    """A table of FlatBuffers, the format in which Arrow describes a batch. Fields go by their numbers."""

    def __init__(self, data: bytes, reference: int) -> None:
        self._data = data
        self._start = reference + self._read_integer("<I", reference)
        self._vtable = self._start - self._read_integer("<i", self._start)

    def has(self, field: int) -> bool:
        return bool(self._offset(field))

    def byte(self, field: int) -> int:
        return self._data[self._start + self._offset(field)] if self.has(field) else 0

    def table(self, field: int) -> "_FlatBuffersTable":
        return _FlatBuffersTable(self._data, self._start + self._offset(field))

    def integer_pairs(self, field: int) -> list[tuple[int, int]]:
        """Returns a vector of structs that have two 64-bit integers each."""
        reference = self._start + self._offset(field)
        vector = reference + self._read_integer("<I", reference)
        count = self._read_integer("<I", vector)
        return list(struct.iter_unpack("<qq", self._data[vector + 4 :][: 16 * count]))

    def _offset(self, field: int) -> int:
        """Returns where a field is from the table's start, or 0 if it is absent."""
        entry = 4 + 2 * field
        vtable_bytes = self._read_integer("<H", self._vtable)
        return self._read_integer("<H", self._vtable + entry) if entry < vtable_bytes else 0

    def _read_integer(self, struct_format: str, position: int) -> int:
        return int(struct.unpack_from(struct_format, self._data, position)[0])
