"""What a rank holds of a weight. Loading, saving, export and the sync are all copies to or from pieces."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from nrl_trainer.hub.weight_files import Shape, WeightFileReader
from nrl_trainer.models.hf_mapping import StoredWeight


@dataclass(frozen=True)
class Shard:
    """A box within a weight."""

    name: str
    global_shape: Shape
    offsets: Shape
    tensor: Tensor  # A view of the rank's own memory.
    is_replica: bool = False  # Another rank holds the same numbers, and speaks for them.
    compute: Callable[[], Tensor] | None = None  # Its numbers, where `tensor` has only a part of their sum.

    def values(self) -> Tensor:
        return self.compute() if self.compute else self.tensor

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.tensor.shape, strict=True))


def shard_of(stored: StoredWeight, rows: Tensor, first_row: int = 0) -> Shard | None:
    """The part of the weight that lies in `rows`, which are the source's from `first_row` on."""
    size = list(stored.view.shape)
    corner = [0] * stored.view.dim()
    start = int(stored.view.storage_offset())
    if rows.dim():
        row = rows.shape[1:].numel()
        across = next((axis for axis, count in enumerate(size) if count > 1 and stored.view.stride(axis) == row), None)
        begin = start // row
        end = begin + (1 if across is None else size[across])
        low = max(begin, first_row)
        high = min(end, first_row + len(rows))
        if low >= high:
            return None
        if across is not None:
            corner[across] = low - begin
            size[across] = high - low
        start += (low - begin - first_row) * row
    tensor = rows.detach().as_strided(size, stored.view.stride(), int(rows.storage_offset()) + start)
    return Shard(stored.name, tuple(stored.view.shape), tuple(corner), tensor)


@torch.no_grad()
def load_shards(files: WeightFileReader, shards: Iterable[Shard]) -> None:
    for shard in shards:
        files.require(shard.name, shard.global_shape)
        shard.tensor.copy_(files.read(shard.name, shard.slices))


def by_name(pieces: Iterable[Shard]) -> dict[str, list[Shard]]:
    found: dict[str, list[Shard]] = {}
    for piece in pieces:
        found.setdefault(piece.name, []).append(piece)
    return found
