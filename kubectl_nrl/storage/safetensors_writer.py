"""Writes a model's weight files box by box, in any order, with no weight in memory."""

import itertools
import json
import math
import mmap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Literal

from kubectl_nrl.storage import dcp_reader
from kubectl_nrl.storage.dcp_reader import DTYPES, DcpChunk, DcpWeight, Shape

_FILE_BYTES = 5 * 10**9
_RUN_NUMBERS = 2**20
_UNSIGNED: dict[int, Literal["B", "H", "I", "Q"]] = {1: "B", 2: "H", 4: "I", 8: "Q"}


class SafetensorsWriter:
    def __init__(self, folder: Path, weights: Sequence[DcpWeight], *, adapter: bool = False) -> None:
        """Makes the files, with room for the numbers. PEFT reads an `adapter` from one file only."""
        self._homes: dict[str, tuple[Path, int]] = {}
        groups = [list(weights)] if adapter else _grouped(weights)
        if len(groups) == 1:
            self._lay_out(folder / f"{'adapter_' * adapter}model.safetensors", groups[0])
            return
        for number, group in enumerate(groups, 1):
            self._lay_out(folder / f"model-{number:05}-of-{len(groups):05}.safetensors", group)
        index = {
            "metadata": {"total_size": sum(weight.size for weight in weights)},
            "weight_map": {name: file.name for name, (file, _) in self._homes.items()},
        }
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

    def write_chunk(self, weight: DcpWeight, chunk: DcpChunk, saved: IO[bytes]) -> None:
        """`saved` is a file with the chunk's range of the checkpoint."""
        saved.flush()
        layout = dcp_reader.chunk_layout(saved, weight, chunk)
        (file, start) = self._homes[weight.name]
        width = weight.width
        with mmap.mmap(saved.fileno(), 0, access=mmap.ACCESS_READ) as source, file.open("r+b") as target:
            for first, step, count, place in _runs(weight.shape, chunk, layout.strides):
                begin = layout.start + first * width
                with memoryview(source)[begin : begin + ((count - 1) * step + 1) * width] as stretch:
                    data = stretch.cast(_UNSIGNED[width])[::step].tobytes()
                target.seek(start + place * width)
                target.write(data)

    def _lay_out(self, file: Path, weights: list[DcpWeight]) -> None:
        weights = sorted(weights, key=lambda weight: -weight.width)  # So that each is aligned.
        starts = [0, *itertools.accumulate(weight.size for weight in weights)]
        entries = {
            weight.name: {"dtype": DTYPES[weight.dtype][0], "shape": weight.shape, "data_offsets": span}
            for weight, span in zip(weights, itertools.pairwise(starts), strict=True)
        }
        header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
        header += b" " * (-len(header) % 8)
        with file.open("xb") as stream:
            before = stream.write(len(header).to_bytes(8, "little") + header)
            stream.truncate(before + starts[-1])
        self._homes |= {weight.name: (file, before + start) for weight, start in zip(weights, starts, strict=False)}


def _grouped(weights: Sequence[DcpWeight]) -> list[list[DcpWeight]]:
    groups: list[list[DcpWeight]] = []
    room = -1
    for weight in weights:
        if weight.size > room:
            groups.append([])
            room = _FILE_BYTES
        groups[-1].append(weight)
        room -= weight.size
    return groups


def _runs(whole: Shape, chunk: DcpChunk, strides: Shape) -> Iterator[tuple[int, int, int, int]]:
    """Stretches that are unbroken in the weight: their start and step in the chunk, their length, and their place."""
    places = [math.prod(whole[axis + 1 :]) for axis in range(len(whole))]
    offsets = sum(at * place for at, place in zip(chunk.offsets, places, strict=True))
    axes = [axis for axis in zip(chunk.shape, strides, places, strict=True) if axis[0] > 1]
    length = 1
    step = axes[-1][1] if axes else 1
    while axes and axes[-1][1:] == (length * step, length):
        length *= axes.pop()[0]
    for index in itertools.product(*(range(size) for size, _, _ in axes)):
        first = sum(at * stride for at, (_, stride, _) in zip(index, axes, strict=True))
        place = offsets + sum(at * place for at, (_, _, place) in zip(index, axes, strict=True))
        for done in range(0, length, _RUN_NUMBERS):
            yield first + done * step, step, min(_RUN_NUMBERS, length - done), place + done
