"""PEFT's LoRA layers in a model that FSDP2 shards by rows."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from nrl_api.experiment import Lora
from nrl_trainer import lora as targets
from nrl_trainer.backends import adam
from nrl_trainer.samples import derive_seed
from nrl_trainer.weights.pieces import Piece
from nrl_trainer.weights.stored import Stored, tensors_of

_NAME = "default"


@runtime_checkable
class Adaptable(Protocol):
    """A backend that can train adapters. With them, its pieces are theirs alone."""

    adapters: "Adapters | None"


def held(stored: Stored, whole: Tensor, shard: Tensor) -> Piece | None:
    """What this rank has of a weight, given its shard of `whole`, or of the gradient or a moment of that."""
    piece = stored.piece(shard, _first_row(whole))
    return piece and replace(piece, duplicate=dist.get_rank() > 0 and not isinstance(whole, DTensor))  # A buffer.


def _first_row(tensor: Tensor) -> int:
    return dist.get_rank() * math.ceil(len(tensor) / dist.get_world_size()) if isinstance(tensor, DTensor) else 0


class Adapters:
    def __init__(self, model: Any, frozen: list[Stored], lora: Lora, seed: int) -> None:
        """Adds them to a model that is not sharded yet, and freezes the weights that it has."""
        from peft import inject_adapter_in_model

        self._model, self._frozen, self._scale = model, frozen, lora.alpha / lora.rank
        names = targets.chosen(lora, targets.adaptable(model))
        inject_adapter_in_model(targets.peft_config(lora, model), model, _NAME).eval()
        self._layers = {f"{name}.weight": model.get_submodule(name) for name in names}
        self.stored: list[Stored] = []  # Under their names in PEFT's files.
        for name in names:
            down, up = (model.get_submodule(f"{name}.lora_{side}.{_NAME}").float().weight for side in "AB")
            # PEFT's own distribution, from a stream that is the same on every rank.
            stream = torch.Generator().manual_seed(derive_seed(seed, "lora", name))
            torch.nn.init.kaiming_uniform_(down, a=math.sqrt(5), generator=stream)
            for side, weight in (("A", down), ("B", up)):
                part, view = f"{name}.lora_{side}", torch.empty(weight.shape, device="meta")
                self.stored.append(Stored(f"base_model.model.{part}.weight", f"{part}.{_NAME}.weight", view))

    @torch.no_grad()
    def merged(self) -> list[Piece]:
        """The model's own weights. Each gets its adapter added only as it is read. All ranks call this together."""
        tensors = {name.replace(".base_layer.", "."): each for name, each in tensors_of(self._model).items()}
        factors = {name: _factors(layer, tensors[name]) for name, layer in self._layers.items()}
        found = []
        for stored in self._frozen:
            whole = tensors[stored.source]
            if piece := held(stored, whole, adam.local(whole)):
                pair = factors.get(stored.source)
                found.append(replace(piece, compute=partial(self._sum, stored, whole, *pair)) if pair else piece)
        return found

    def _sum(self, stored: Stored, whole: Tensor, left: Tensor, right: Tensor) -> Tensor:
        piece = held(stored, whole, torch.addmm(adam.local(whole).float(), left, right, alpha=self._scale))
        assert piece, "it has the rows that the frozen weight has"
        return piece.tensor


def _factors(layer: Any, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Their product has this rank's rows of `weight`."""
    down, up = (each[_NAME].weight.full_tensor() for each in (layer.lora_A, layer.lora_B))
    left, right = (down.T, up.T) if layer.fan_in_fan_out else (up, down)
    first = _first_row(weight)
    return left[first : first + len(adam.local(weight))].clone(), right
