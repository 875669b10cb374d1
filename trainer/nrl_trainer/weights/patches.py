"""Delta sync: a patch stands in for a bucket, and has only those of its numbers that changed since the last sync.

A patch is itself a bucket, so it travels as any other does. It holds the changed numbers of the bucket's bfloat16
matrices, with their positions in the bucket, and the bucket's other weights whole.

An engine's loader takes only full weights, and only it knows where each number goes. So the receiver gives it weights
that are NaN wherever nothing has changed, and makes each copy into the model skip those numbers. A loader that does
more than copy may defeat that, so `WeightSynchronizer` first compares a patched model's checksum with a whole sync's.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from nrl_trainer.hub.weight_files import Shape
from nrl_trainer.weights.buckets import Bucket
from nrl_trainer.weights.shards import Shard, group_by_name

_POSITIONS = "patch.positions"
_VALUES = "patch.values"
_BYTES_PER_CHANGE = 6
_MAX_SHARE_OF_BUCKET = 0.3  # A larger patch would save little time, and cost an engine more memory.
_MAX_BUCKET_BYTES = 2**32  # Positions are in int32.
_CHECKSUM_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class Patch:
    """The layout of a patch, and this rank's shards of it."""

    bucket: Bucket
    shards: dict[str, list[Shard]]


class PatchMaker:
    """Remembers, in host memory, what a rank's shards held at the last sync. All ranks make each call together."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last_values: dict[tuple[str, Shape], Tensor] = {}  # By each shard's name and offsets.

    def make_patch(self, bucket: Bucket, shards: Mapping[str, Sequence[Shard]]) -> Patch | None:
        """Returns what has changed since the last call, or None if the whole bucket has to be sent."""
        max_bytes = _MAX_SHARE_OF_BUCKET * bucket.size
        changes = self._own_changes(bucket, shards, max_count=max_bytes / _BYTES_PER_CHANGE)
        counts: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(counts, len(changes[0]) if changes else None)
        if not changes or None in counts:
            return None

        shape = (sum(counts),)
        whole_shapes = {name: size for name, size in bucket.shapes.items() if not _is_patched(bucket, name)}
        dtypes = bucket.own_dtypes | {_POSITIONS: torch.int32}
        layout = Bucket({_POSITIONS: shape, _VALUES: shape} | whole_shapes, bucket.dtype, dtypes)
        if layout.size > max_bytes:
            return None
        positions, values = changes
        offsets = (sum(counts[: dist.get_rank()]),)
        own_shards = [Shard(_POSITIONS, shape, offsets, positions), Shard(_VALUES, shape, offsets, values)]
        own_shards += [shard for name in whole_shapes for shard in shards.get(name, ())]
        return Patch(layout, group_by_name(own_shards))

    @torch.no_grad()
    def _own_changes(
        self, bucket: Bucket, shards: Mapping[str, Sequence[Shard]], max_count: float
    ) -> tuple[Tensor, Tensor] | None:
        """Returns the positions and values of this rank's changes, or None if a patch cannot hold them."""
        if bucket.size > _MAX_BUCKET_BYTES:
            return None
        positions = [torch.empty(0, dtype=torch.int32, device=self._device)]
        values = [torch.empty(0, dtype=bucket.dtype, device=self._device)]
        count = 0
        is_complete = True
        places = bucket.weights(torch.empty(bucket.size, dtype=torch.uint8, device="meta"))
        for shard in (shard for name in places if _is_patched(bucket, name) for shard in shards.get(name, ())):
            new_values = shard.values().to(self._device, bucket.dtype)
            is_changed = self._compare_and_remember(shard, new_values)
            count += int(is_changed.count_nonzero())
            is_complete = is_complete and count <= max_count
            if is_complete:  # Otherwise the remaining shards are only remembered.
                positions.append(_positions_in_bucket(is_changed, places[shard.name][shard.slices]))
                values.append(new_values[is_changed])
        all_values = torch.cat(values)
        if not is_complete or all_values.isnan().any():  # The receiver would take a NaN for no change.
            return None
        return torch.cat(positions), all_values

    def _compare_and_remember(self, shard: Shard, values: Tensor) -> Tensor:
        """Returns which of a shard's numbers differ in any bit from those of the last call. At first, all do."""
        key = (shard.name, shard.offsets)
        if key not in self._last_values:
            self._last_values[key] = values.to("cpu", copy=True)
            return torch.ones_like(values, dtype=torch.bool)
        last_values = self._last_values[key]
        is_changed = values.view(torch.int16) != last_values.to(self._device).view(torch.int16)
        last_values.copy_(values)
        return is_changed


def expand_patch(patch: Mapping[str, Tensor], bucket: Bucket, device: torch.device) -> dict[str, Tensor]:
    """Returns all of a bucket's weights, with NaN for each number that the patch leaves as it is."""
    numbers = torch.full((bucket.size // bucket.dtype.itemsize,), torch.nan, dtype=bucket.dtype, device=device)
    numbers[patch[_POSITIONS].to(device)] = patch[_VALUES].to(device)
    return {name: patch.get(name, weight) for name, weight in bucket.weights(numbers.view(torch.uint8)).items()}


class CopiesSkipNan(TorchDispatchMode):
    """A context in which a copy into one of the given tensors, or into a view of one, skips the source's NaNs."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages = {tensor.untyped_storage().data_ptr() for tensor in tensors}

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.aten.copy_.default and args[0].untyped_storage().data_ptr() in self._storages:
            target = args[0]
            source = args[1].to(target)
            return torch.where(source.isnan(), target, source, out=target)
        return func(*args, **(kwargs or {}))


def checksum(tensors: Iterable[Tensor], device: torch.device) -> int:
    """Returns a hash of the tensors' bytes. It is computed on the device, so that they need not be copied from it."""
    generator = torch.Generator().manual_seed(0)
    multipliers = torch.randint(2**62, (_CHECKSUM_CHUNK_BYTES,), generator=generator).to(device)
    total = torch.zeros((), dtype=torch.int64, device=device)
    for tensor in tensors:
        for chunk in tensor.detach().contiguous().view(-1).view(torch.uint8).split(_CHECKSUM_CHUNK_BYTES):
            total = 31 * total + (chunk.to(device) * multipliers[: len(chunk)]).sum()
    return int(total)


def _is_patched(bucket: Bucket, name: str) -> bool:
    """Vectors go whole. They are small, and are what loaders most often compute with."""
    return name not in bucket.own_dtypes and len(bucket.shapes[name]) > 1


def _positions_in_bucket(is_changed: Tensor, place: Tensor) -> Tensor:
    """Returns where a shard's changed numbers lie in the bucket. `place` is the shard's view of the bucket."""
    strides = torch.tensor(place.stride(), device=is_changed.device)
    return ((is_changed.nonzero() * strides).sum(dim=1) + int(place.storage_offset())).int()
