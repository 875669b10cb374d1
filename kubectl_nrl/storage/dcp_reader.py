"""Reads `torch.distributed.checkpoint`'s files without PyTorch, and without running anything that a pickle names."""

import io
import math
import pickle
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

from nrl_api.errors import UserError, one_line

Shape = tuple[int, ...]
# By PyTorch's name: that of safetensors, and the bytes of one number. All weights are float32, but buffers need not be.
DTYPES = {
    "float64": ("F64", 8),
    "float32": ("F32", 4),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "int64": ("I64", 8),
    "int32": ("I32", 4),
    "int16": ("I16", 2),
    "int8": ("I8", 1),
    "uint8": ("U8", 1),
    "bool": ("BOOL", 1),
}
_WEIGHT = "weight/"
_LOCAL_HEADER = struct.Struct("<26xHH")  # Of a zip's entry. It ends with the lengths of the two fields after it.
_NOT_AS_EXPECTED = (
    *(pickle.UnpicklingError, zipfile.BadZipFile, struct.error, EOFError),
    *(AttributeError, LookupError, TypeError, ValueError, OverflowError, RuntimeError),
)


@dataclass(frozen=True)
class DcpChunk:
    """A box within a weight, which `torch.save` wrote to a range of a file."""

    offsets: Shape
    shape: Shape
    file: str
    offset: int
    length: int


@dataclass(frozen=True)
class DcpWeight:
    name: str
    dtype: str
    shape: Shape
    chunks: list[DcpChunk]

    @property
    def width(self) -> int:
        return DTYPES[self.dtype][1]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.width


@dataclass(frozen=True)
class ChunkLayout:
    """Where a chunk's numbers lie within its range."""

    start: int  # In bytes.
    strides: Shape  # In numbers.


class _Inert:
    """Stands for every class and function of a pickle, and only remembers what it was given."""

    name: str
    arguments: tuple[Any, ...]
    state: Any

    def __new__(cls, *arguments: Any) -> "_Inert":
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))

    def find_class(self, module: str, name: str) -> Any:
        return type("Inert", (_Inert,), {"name": name})

    def persistent_load(self, pid: Any) -> Any:
        return pid


def list_weights(metadata: bytes) -> list[DcpWeight]:
    """Those that `.metadata` lists, without the optimizer's state."""
    with _reading(".metadata"):
        top = _Unpickler(metadata).load().state
        homes = {
            (index.state["fqn"], _size(index.state["offset"])): home.state
            for index, home in top["storage_data"].items()
            if index.state["fqn"].startswith(_WEIGHT)
        }
        found = [
            _weight(key, each.state, homes)
            for key, each in top["state_dict_metadata"].items()
            if key.startswith(_WEIGHT)
        ]
        _require(bool(found), "it lists no weights")
        return found


def chunk_layout(saved: IO[bytes], weight: DcpWeight, chunk: DcpChunk) -> ChunkLayout:
    """`saved` holds the chunk's range alone. Checks its numbers against the CRC that was written with them."""
    with _reading(f"{weight.name} in {chunk.file}"), zipfile.ZipFile(saved) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        _require(all(each.compress_type == zipfile.ZIP_STORED for each in entries.values()), "it is compressed")
        _require(archive.testzip() is None, "its checksum is wrong")
        _require(archive.read(entries["byteorder"]) == b"little", "it is big-endian")
        (_, _, key, _, count), first, shape, strides, *_ = (
            _Unpickler(archive.read(entries["data.pkl"])).load().arguments
        )
        data = entries[f"data/{key}"]
        _require(shape == chunk.shape and data.file_size == count * weight.width, "it differs from .metadata")
        axes = [(size, stride) for size, stride in zip(shape, _numbers(strides), strict=True) if size > 1]
        last = first + sum((size - 1) * stride for size, stride in axes)
        _require(0 <= first <= last < count and all(stride for _, stride in axes), "it lacks numbers")
        saved.seek(data.header_offset)
        start = data.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(saved.read(_LOCAL_HEADER.size)))
        return ChunkLayout(start + first * weight.width, strides)


def _weight(key: str, state: Any, homes: dict[tuple[str, Shape], Any]) -> DcpWeight:
    whole = _size(state["size"])
    dtype = state["properties"].state[0].name
    chunks = []
    _require(dtype in DTYPES, f"{key} has the type {dtype}")
    for box in state["chunks"]:
        offsets = _size(box.state["offsets"])
        shape = _size(box.state["sizes"])
        if math.prod(shape):
            _require(all(a + b <= c for a, b, c in zip(offsets, shape, whole, strict=True)), f"{key} overflows")
            home = homes.pop((key, offsets))
            chunks.append(DcpChunk(offsets, shape, home["relative_path"], *_numbers((home["offset"], home["length"]))))
    _require(sum(math.prod(chunk.shape) for chunk in chunks) == math.prod(whole), f"a part of {key} is missing")
    return DcpWeight(key.removeprefix(_WEIGHT), dtype, whole, chunks)


def _size(size: _Inert) -> Shape:
    return _numbers(size.arguments[0])


def _numbers(values: Any) -> Shape:
    _require(all(type(value) is int and value >= 0 for value in values), "a size is no count")
    return tuple(values)


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except _NOT_AS_EXPECTED as error:
        raise UserError(one_line(f"the checkpoint is damaged at {what}: {error}; choose another step", 400)) from None
