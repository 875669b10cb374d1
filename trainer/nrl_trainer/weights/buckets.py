"""Whole weights side by side in one buffer of bytes."""

import math
import re
from dataclasses import dataclass

import torch
from torch import Tensor

from nrl_trainer.hub.weight_files import Shape

_ALIGNMENT = 64


@dataclass(frozen=True)
class Bucket:
    shapes: dict[str, Shape]
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return sum(_room(shape, self.dtype) for shape in self.shapes.values())

    def weights(self, buffer: Tensor) -> dict[str, Tensor]:
        rooms = buffer[: self.size].split([_room(shape, self.dtype) for shape in self.shapes.values()])
        return {
            name: room.view(self.dtype)[: math.prod(shape)].view(shape)
            for (name, shape), room in zip(self.shapes.items(), rooms, strict=True)
        }


def plan(shapes: dict[str, Shape], dtype: torch.dtype, limit: int) -> list[Bucket]:
    """vLLM's loaders take only whole weights, so no bucket can be smaller than the largest."""
    limit = max(limit, *(_room(shape, dtype) for shape in shapes.values()))
    groups: list[dict[str, Shape]] = []
    free = -1
    for name in sorted(shapes, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(9), name)):
        if (room := _room(shapes[name], dtype)) > free:
            groups.append({})
            free = limit
        groups[-1][name] = shapes[name]
        free -= room
    return [Bucket(group, dtype) for group in groups]


def _room(shape: Shape, dtype: torch.dtype) -> int:
    return math.ceil(math.prod(shape) * dtype.itemsize / _ALIGNMENT) * _ALIGNMENT
