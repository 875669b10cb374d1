"""PEFT's LoRA layers in a model that FSDP2 shards by rows."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from nrl_api.spec.training import Lora
from nrl_trainer.backends import optimizer_state
from nrl_trainer.backends.fsdp.row_shards import first_row, held
from nrl_trainer.models import lora as targets
from nrl_trainer.models.hf_mapping import StoredWeight, tensors_of
from nrl_trainer.models.lora import ADAPTER_NAME
from nrl_trainer.samples import derive_seed
from nrl_trainer.weights.shards import Shard


@runtime_checkable
class SupportsLora(Protocol):
    """A backend that can train adapters. With them, its pieces are theirs alone."""

    adapters: "Adapters | None"


class Adapters:
    def __init__(self, model: Any, frozen: list[StoredWeight], lora: Lora) -> None:
        """Adds them to a model on `meta` that is not sharded yet, and freezes the weights that it has."""
        self._model = model
        self._frozen = frozen
        self._scale = lora.alpha / lora.rank
        self._names = targets.target_names(lora, targets.adaptable_layers(model))
        self.stored = targets.inject(lora, model)
        self._layers = {f"{name}.weight": model.get_submodule(name) for name in self._names}

    @torch.no_grad()
    def initialize(self, seed: int) -> None:
        """Draws each A from PEFT's own distribution, by a stream that is the same on every rank. Each B stays zero."""
        for name in self._names:
            down = self._model.get_submodule(f"{name}.lora_A.{ADAPTER_NAME}").weight
            stream = torch.Generator().manual_seed(derive_seed(seed, "lora", name))
            drawn = torch.nn.init.kaiming_uniform_(torch.empty(down.shape), a=math.sqrt(5), generator=stream)
            shard = optimizer_state.local(down)
            first = first_row(down)
            shard.copy_(drawn[first : first + len(shard)])

    def frozen(self) -> list[Shard]:
        """The model's own weights."""
        return [piece for _, _, piece in self._frozen_shards()]

    @torch.no_grad()
    def merged(self) -> list[Shard]:
        """The model's own weights. Each gets its adapter added only as it is read. All ranks call this together."""
        tensors = self._tensors()
        factors = {name: _factors(layer, tensors[name]) for name, layer in self._layers.items()}
        found = []
        for stored, whole, piece in self._frozen_shards():
            pair = factors.get(stored.source)
            found.append(replace(piece, compute=partial(self._sum, stored, whole, *pair)) if pair else piece)
        return found

    def _tensors(self) -> dict[str, Tensor]:
        """By the names that they had before the adapters came."""
        return {name.replace(".base_layer.", "."): each for name, each in tensors_of(self._model).items()}

    def _frozen_shards(self) -> Iterator[tuple[StoredWeight, Tensor, Shard]]:
        tensors = self._tensors()
        for stored in self._frozen:
            whole = tensors[stored.source]
            if piece := held(stored, whole, optimizer_state.local(whole)):
                yield stored, whole, piece

    def _sum(self, stored: StoredWeight, whole: Tensor, left: Tensor, right: Tensor) -> Tensor:
        piece = held(stored, whole, torch.addmm(optimizer_state.local(whole).float(), left, right, alpha=self._scale))
        assert piece, "it has the rows that the frozen weight has"
        return piece.tensor


def _factors(layer: Any, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Their product has this rank's rows of `weight`."""
    down, up = (each[ADAPTER_NAME].weight.full_tensor() for each in (layer.lora_A, layer.lora_B))
    left, right = (down.T, up.T) if layer.fan_in_fan_out else (up, down)
    first = first_row(weight)
    return left[first : first + len(optimizer_state.local(weight))].clone(), right
