"""Divides a model's weights into buckets, so that a weight sync needs memory for only one bucket at a time."""

import math
import re
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nrl_trainer.hub.weight_files import Shape

_ALIGNMENT = 64


@dataclass(frozen=True)
class Bucket:
    """The layout of some full weights that lie side by side in one buffer of bytes."""

    shapes: dict[str, Shape]
    dtype: torch.dtype
    own_dtypes: dict[str, torch.dtype] = field(default_factory=dict)  # Of the weights that do not take `dtype`.

    @property
    def size(self) -> int:
        """The bytes that the bucket takes."""
        return sum(self._sizes())

    def weights(self, buffer: Tensor) -> dict[str, Tensor]:
        """Each weight as a view of `buffer`."""
        regions = buffer[: self.size].split(self._sizes())
        return {
            name: region.view(self._dtype_of(name))[: math.prod(shape)].view(shape)
            for (name, shape), region in zip(self.shapes.items(), regions, strict=True)
        }

    def _dtype_of(self, name: str) -> torch.dtype:
        return self.own_dtypes.get(name, self.dtype)

    def _sizes(self) -> list[int]:
        return [_aligned_bytes(shape, self._dtype_of(name)) for name, shape in self.shapes.items()]


def plan_buckets(
    shapes: dict[str, Shape], dtype: torch.dtype, limit: int, own_dtypes: dict[str, torch.dtype] | None = None
) -> list[Bucket]:
    """Fills buckets of up to `limit` bytes, in the order of the layers.

    vLLM's loaders take only full weights, so the limit is raised to the size of the largest.
    """
    own_dtypes = own_dtypes or {}
    sizes = {name: _aligned_bytes(shape, own_dtypes.get(name, dtype)) for name, shape in shapes.items()}
    limit = max(limit, *sizes.values())
    contents: list[dict[str, Shape]] = []
    free_bytes = -1
    for name in sorted(shapes, key=_natural_order):
        if sizes[name] > free_bytes:
            contents.append({})
            free_bytes = limit
        contents[-1][name] = shapes[name]
        free_bytes -= sizes[name]
    return [
        Bucket(bucket_shapes, dtype, {name: own_dtypes[name] for name in bucket_shapes if name in own_dtypes})
        for bucket_shapes in contents
    ]


def _natural_order(name: str) -> str:
    """A sort key by which layer 2 comes before layer 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)


def _aligned_bytes(shape: Shape, dtype: torch.dtype) -> int:
    return math.ceil(math.prod(shape) * dtype.itemsize / _ALIGNMENT) * _ALIGNMENT
