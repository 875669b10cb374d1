"""What LoRA is on every backend."""

import math
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from nrl_trainer.hub.weight_files import Shape
from nrl_trainer.samples import derive_seed
from nrl_trainer.weights.shards import Shard


class Adapters(Protocol):
    """The adapters of one model, and the frozen weights under them."""

    def merged_shards(self) -> list[Shard]:
        """The base model's shards, each of which adds its adapter only as it is read. All ranks call this together."""

    def set_dropout(self, enabled: bool) -> None:
        """Turns dropout on or off. Its masks come from torch's global generator, which recomputation winds back."""


@runtime_checkable
class SupportsLora(Protocol):
    """A backend that can train adapters. If it has any, its `shards` are theirs alone."""

    @property
    def adapters(self) -> Adapters | None: ...


def initial_lora_a(layer_name: str, shape: Shape, seed: int) -> Tensor:
    """Draws a layer's whole A from PEFT's own distribution, with the same numbers on every rank."""
    generator = torch.Generator().manual_seed(derive_seed(seed, "lora", layer_name))
    return torch.nn.init.kaiming_uniform_(torch.empty(shape), a=math.sqrt(5), generator=generator)
