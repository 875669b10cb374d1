"""Reads the files of `torch.distributed.checkpoint` (DCP) without PyTorch, and without running what a pickle names.

`.metadata` is a pickle that lists each weight's chunks, which are the shards that the ranks saved. A chunk is a zip
from `torch.save`, in a range of a `.distcp` file. It holds a pickle with the tensor's layout, and the raw elements.
"""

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
# Maps PyTorch's name to safetensors' name and an element's bytes. All weights are float32, but buffers need not be.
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
_WEIGHT_PREFIX = "weight/"
_LOCAL_HEADER = struct.Struct("<26xHH")  # A zip entry's header, which ends with the lengths of the two fields after it.
_PARSE_ERRORS = (
    pickle.UnpicklingError,
    zipfile.BadZipFile,
    struct.error,
    EOFError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
    OverflowError,
    RuntimeError,
)


@dataclass(frozen=True)
class DcpChunk:
    """A shard of a weight, and the range of a file that `torch.save` wrote it to."""

    offsets: Shape  # Where the shard starts in the weight.
    shape: Shape
    file: str
    file_offset: int
    length: int  # In bytes.


@dataclass(frozen=True)
class DcpWeight:
    """A weight in a checkpoint, with its Hugging Face name and its global shape."""

    name: str
    dtype: str
    shape: Shape
    chunks: list[DcpChunk]

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype][1]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


@dataclass(frozen=True)
class ChunkLayout:
    """Where a chunk's elements lie within its range of the file."""

    start: int  # In bytes.
    strides: Shape  # In elements.


class _Stub:
    """Stands for every class and function that a pickle names, and only remembers what it was given."""

    name: str
    arguments: tuple[Any, ...]
    state: Any

    def __new__(cls, *arguments: Any) -> "_Stub":
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _StubUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))

    def find_class(self, module: str, name: str) -> Any:
        return type("Stub", (_Stub,), {"name": name})

    def persistent_load(self, pid: Any) -> Any:
        return pid


def list_weights(metadata: bytes) -> list[DcpWeight]:
    """Returns the weights that `.metadata` lists, without the optimizer's state."""
    with _as_damage(".metadata"):
        root = _StubUnpickler(metadata).load().state
        locations = {
            (index.state["fqn"], _torch_size(index.state["offset"])): location.state
            for index, location in root["storage_data"].items()
            if index.state["fqn"].startswith(_WEIGHT_PREFIX)
        }
        weights = [
            _parse_weight(key, tensor.state, locations)
            for key, tensor in root["state_dict_metadata"].items()
            if key.startswith(_WEIGHT_PREFIX)
        ]
        _require(bool(weights), "it lists no weights")
        return weights


def chunk_layout(chunk_file: IO[bytes], weight: DcpWeight, chunk: DcpChunk) -> ChunkLayout:
    """Finds the elements in a file that holds the chunk's range alone, and checks them against the zip's CRC."""
    with _as_damage(f"{weight.name} in {chunk.file}"), zipfile.ZipFile(chunk_file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        _require(all(entry.compress_type == zipfile.ZIP_STORED for entry in entries.values()), "it is compressed")
        _require(archive.testzip() is None, "its checksum is wrong")
        _require(archive.read(entries["byteorder"]) == b"little", "it is big-endian")

        # The pickle is a call of `torch._utils._rebuild_tensor_v2`.
        call = _StubUnpickler(archive.read(entries["data.pkl"])).load()
        storage, first_element, shape, strides, *_ = call.arguments
        _, _, storage_key, _, element_count = storage
        data = entries[f"data/{storage_key}"]
        matches_metadata = shape == chunk.shape and data.file_size == element_count * weight.itemsize
        _require(matches_metadata, "it differs from .metadata")
        axes = [(size, stride) for size, stride in zip(shape, _counts(strides), strict=True) if size > 1]
        last_element = first_element + sum((size - 1) * stride for size, stride in axes)
        is_in_bounds = 0 <= first_element <= last_element < element_count
        _require(is_in_bounds and all(stride for _, stride in axes), "it lacks numbers")

        chunk_file.seek(data.header_offset)
        name_length, extra_length = _LOCAL_HEADER.unpack(chunk_file.read(_LOCAL_HEADER.size))
        data_start = data.header_offset + _LOCAL_HEADER.size + name_length + extra_length
        return ChunkLayout(data_start + first_element * weight.itemsize, strides)


def _parse_weight(key: str, tensor: Any, locations: dict[tuple[str, Shape], Any]) -> DcpWeight:
    """Parses a `TensorStorageMetadata`. `locations` has the range of each chunk, by its weight's key and offsets."""
    global_shape = _torch_size(tensor["size"])
    dtype = tensor["properties"].state[0].name
    _require(dtype in DTYPES, f"{key} has the type {dtype}")
    chunks = []
    for shard in tensor["chunks"]:
        offsets = _torch_size(shard.state["offsets"])
        shape = _torch_size(shard.state["sizes"])
        if not math.prod(shape):
            continue
        fits = all(start + size <= limit for start, size, limit in zip(offsets, shape, global_shape, strict=True))
        _require(fits, f"{key} overflows")
        location = locations.pop((key, offsets))
        file_offset, length = _counts((location["offset"], location["length"]))
        chunks.append(DcpChunk(offsets, shape, location["relative_path"], file_offset, length))
    element_count = sum(math.prod(chunk.shape) for chunk in chunks)
    _require(element_count == math.prod(global_shape), f"a part of {key} is missing")
    return DcpWeight(key.removeprefix(_WEIGHT_PREFIX), dtype, global_shape, chunks)


def _torch_size(size: _Stub) -> Shape:
    return _counts(size.arguments[0])


def _counts(values: Any) -> Shape:
    """Returns the values, once it has checked that they are integers and not negative."""
    _require(all(type(value) is int and value >= 0 for value in values), "a size is no count")
    return tuple(values)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


@contextmanager
def _as_damage(part: str) -> Iterator[None]:
    """Reports any failure to parse `part` as a damaged checkpoint."""
    try:
        yield
    except _PARSE_ERRORS as error:
        raise UserError(one_line(f"the checkpoint is damaged at {part}: {error}; choose another step", 400)) from None
