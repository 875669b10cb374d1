"""Writes a model's safetensors files shard by shard, in any order, with no whole weight in memory."""

import itertools
import json
import math
import mmap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Literal, NamedTuple

from nrl_api.storage import dcp_reader
from nrl_api.storage.dcp_reader import DTYPES, DcpChunk, DcpWeight, Shape

_MAX_FILE_BYTES = 5 * 10**9
_MAX_SPAN_ELEMENTS = 2**20
_UNSIGNED_FORMATS: dict[int, Literal["B", "H", "I", "Q"]] = {1: "B", 2: "H", 4: "I", 8: "Q"}  # By an element's bytes.


class _Span(NamedTuple):
    """Elements that are contiguous in the weight, and evenly spaced in the chunk. All fields count elements."""

    source_start: int
    source_step: int
    target_start: int
    length: int


class _Axis(NamedTuple):
    size: int
    source_stride: int
    target_stride: int


class SafetensorsWriter:
    """Creates the files at their full sizes, and then copies each chunk of a checkpoint to its place in them."""

    def __init__(self, folder: Path, weights: Sequence[DcpWeight], *, adapter: bool = False) -> None:
        self._locations: dict[str, tuple[Path, int]] = {}  # Each weight's file, and its offset there.
        if adapter:  # PEFT reads an adapter from one file only.
            self._create_file(folder / "adapter_model.safetensors", weights)
            return
        groups = _group_into_files(weights)
        if len(groups) == 1:
            self._create_file(folder / "model.safetensors", groups[0])
            return
        for number, group in enumerate(groups, 1):
            self._create_file(folder / f"model-{number:05}-of-{len(groups):05}.safetensors", group)
        index = {
            "metadata": {"total_size": sum(weight.nbytes for weight in weights)},
            "weight_map": {name: file.name for name, (file, _) in self._locations.items()},
        }
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

    def write_chunk(self, weight: DcpWeight, chunk: DcpChunk, chunk_file: IO[bytes]) -> None:
        """Copies a chunk's elements out of `chunk_file`, which holds its range of the checkpoint."""
        chunk_file.flush()
        layout = dcp_reader.chunk_layout(chunk_file, weight, chunk)
        file, weight_start = self._locations[weight.name]
        itemsize = weight.itemsize
        with mmap.mmap(chunk_file.fileno(), 0, access=mmap.ACCESS_READ) as source, file.open("r+b") as target:
            for span in _spans(weight.shape, chunk, layout.strides):
                begin = layout.start + span.source_start * itemsize
                end = begin + ((span.length - 1) * span.source_step + 1) * itemsize
                with memoryview(source)[begin:end] as view:
                    data = view.cast(_UNSIGNED_FORMATS[itemsize])[:: span.source_step].tobytes()
                target.seek(weight_start + span.target_start * itemsize)
                target.write(data)

    def _create_file(self, file: Path, weights: Sequence[DcpWeight]) -> None:
        """Writes the header, and leaves room for the weights."""
        entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
        starts = {}
        end = 0
        for weight in sorted(weights, key=lambda weight: -weight.itemsize):  # The widest first, so each is aligned.
            start = starts[weight.name] = end
            end += weight.nbytes
            dtype, _ = DTYPES[weight.dtype]
            entries[weight.name] = {"dtype": dtype, "shape": weight.shape, "data_offsets": (start, end)}
        header = json.dumps(entries).encode()
        header += b" " * (-len(header) % 8)
        with file.open("xb") as stream:
            header_bytes = stream.write(len(header).to_bytes(8, "little") + header)
            stream.truncate(header_bytes + end)
        self._locations |= {name: (file, header_bytes + start) for name, start in starts.items()}


def _group_into_files(weights: Sequence[DcpWeight]) -> list[list[DcpWeight]]:
    groups: list[list[DcpWeight]] = []
    free_bytes = -1
    for weight in weights:
        if weight.nbytes > free_bytes:
            groups.append([])
            free_bytes = _MAX_FILE_BYTES
        groups[-1].append(weight)
        free_bytes -= weight.nbytes
    return groups


def _spans(global_shape: Shape, chunk: DcpChunk, source_strides: Shape) -> Iterator[_Span]:
    """Yields spans that cover the chunk, and are as long as its layout and `_MAX_SPAN_ELEMENTS` allow."""
    target_strides = [math.prod(global_shape[axis + 1 :]) for axis in range(len(global_shape))]
    chunk_start = sum(offset * stride for offset, stride in zip(chunk.offsets, target_strides, strict=True))
    axes = [_Axis(*axis) for axis in zip(chunk.shape, source_strides, target_strides, strict=True)]
    axes = [axis for axis in axes if axis.size > 1]

    # Merge the inner axes for as long as each continues the span, both in the chunk and in the weight.
    length = 1
    step = axes[-1].source_stride if axes else 1
    while axes and axes[-1].source_stride == length * step and axes[-1].target_stride == length:
        length *= axes.pop().size

    for indexes in itertools.product(*(range(axis.size) for axis in axes)):
        source_start = sum(index * axis.source_stride for index, axis in zip(indexes, axes, strict=True))
        target_start = chunk_start + sum(index * axis.target_stride for index, axis in zip(indexes, axes, strict=True))
        for done in range(0, length, _MAX_SPAN_ELEMENTS):
            yield _Span(source_start + done * step, step, target_start + done, min(_MAX_SPAN_ELEMENTS, length - done))
