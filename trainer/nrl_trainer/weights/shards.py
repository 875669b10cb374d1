"""The part of a weight that one rank holds. Loading, saving, export and the weight sync all copy to or from shards."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nrl_trainer.hub.weight_files import Shape, WeightFileReader
from nrl_trainer.models.hf_mapping import StoredWeight


@dataclass(frozen=True)
class Shard:
    """A rectangular slice of one of the tensors in a model's Hugging Face files."""

    name: str
    global_shape: Shape
    offsets: Shape  # Where the slice begins, along each axis.
    tensor: Tensor  # A view of the rank's own memory.
    is_replica: bool = False  # Another rank holds the same numbers, and is the one that saves and sends them.
    compute: Callable[[], Tensor] | None = None  # Set where the values are not just `tensor`, as with a merged adapter.
    keeps_dtype: bool = False  # It is sent and exported as it is, and not in the run's precision.

    def values(self) -> Tensor:
        """The numbers to send or export."""
        return self.compute() if self.compute else self.tensor

    def transposed(self) -> "Shard":
        """The same memory, as a shard of the weight with its last two axes swapped."""
        shape, offsets = ((*sizes[:-2], sizes[-1], sizes[-2]) for sizes in (self.global_shape, self.offsets))
        return replace(self, global_shape=shape, offsets=offsets, tensor=self.tensor.mT)

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index of this shard within the full weight."""
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.tensor.shape, strict=True))


def shard_of(stored: StoredWeight, rows: Tensor, first_row: int = 0) -> Shard | None:
    """The part of a stored weight that lies in `rows`, which are its source parameter's rows from `first_row` on.

    The weight is a strided view of the parameter: all of it, say, or one expert's matrix among the stacked experts.
    """
    view = stored.view
    shape = list(view.shape)
    offsets = [0] * view.dim()
    storage_offset = int(view.storage_offset())
    if rows.dim():
        row_size = rows.shape[1:].numel()
        # The weight's axis that runs along the parameter's rows. It has none if it lies within one row.
        row_axis = next((axis for axis, size in enumerate(shape) if size > 1 and view.stride(axis) == row_size), None)
        weight_start = storage_offset // row_size
        weight_end = weight_start + (1 if row_axis is None else shape[row_axis])
        overlap_start = max(weight_start, first_row)
        overlap_end = min(weight_end, first_row + len(rows))
        if overlap_start >= overlap_end:
            return None
        if row_axis is not None:
            offsets[row_axis] = overlap_start - weight_start
            shape[row_axis] = overlap_end - overlap_start
        storage_offset += (overlap_start - weight_start - first_row) * row_size
    tensor = rows.detach().as_strided(shape, view.stride(), int(rows.storage_offset()) + storage_offset)
    return Shard(stored.name, tuple(view.shape), tuple(offsets), tensor)


@torch.no_grad()
def load_shards(files: WeightFileReader, shards: Iterable[Shard]) -> None:
    """Fills each shard from the model's files, reading only its slice."""
    for shard in shards:
        files.require(shard.name, shard.global_shape)
        shard.tensor.copy_(files.read(shard.name, shard.slices))


def group_by_name(shards: Iterable[Shard]) -> dict[str, list[Shard]]:
    by_name: dict[str, list[Shard]] = {}
    for shard in shards:
        by_name.setdefault(shard.name, []).append(shard)
    return by_name
