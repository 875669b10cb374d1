"""PEFT's LoRA layers in a model that FSDP2 shards by rows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nrl_api.spec.training import Lora
from nrl_trainer.backends import optimizer_state
from nrl_trainer.backends.adapters import initial_lora_a
from nrl_trainer.backends.fsdp.row_shards import first_row, local_shard
from nrl_trainer.models.hf_mapping import StoredWeight, tensors_of
from nrl_trainer.models.lora import ADAPTER_NAME, adaptable_layers, inject, target_names
from nrl_trainer.weights.shards import Shard


class LoraAdapters:
    """The adapters of one model, and the frozen weights under them."""

    def __init__(self, model: Any, frozen_weights: list[StoredWeight], lora: Lora) -> None:
        """Adds adapters to a meta model that is not sharded yet, and freezes the weights that it has."""
        self._model = model
        self._frozen_weights = frozen_weights
        self._scale = lora.alpha / lora.rank
        self._layer_names = target_names(lora, adaptable_layers(model))
        self.stored_weights = inject(lora, model)
        self._layers_by_weight = {f"{name}.weight": model.get_submodule(name) for name in self._layer_names}

    @torch.no_grad()
    def initialize(self, seed: int) -> None:
        """Draws each A from PEFT's own distribution, with the same numbers on every rank. Each B stays zero."""
        for name in self._layer_names:
            lora_a = self._model.get_submodule(f"{name}.lora_A.{ADAPTER_NAME}").weight
            drawn = initial_lora_a(name, tuple(lora_a.shape), seed)
            local_rows = optimizer_state.local(lora_a)
            start = first_row(lora_a)
            local_rows.copy_(drawn[start : start + len(local_rows)])

    def set_dropout(self, enabled: bool) -> None:
        for layer in self._layers_by_weight.values():
            layer.lora_dropout.train(enabled)

    def frozen_shards(self) -> list[Shard]:
        """The shards of the base model."""
        return [shard for _, _, shard in self._frozen_shards_with_sources()]

    @torch.no_grad()
    def merged_shards(self) -> list[Shard]:
        """The base model's shards, each of which adds its adapter only as it is read. All ranks call this together."""
        parameters = self._parameters()
        factors = {name: _factors(layer, parameters[name]) for name, layer in self._layers_by_weight.items()}
        shards = []
        for stored, parameter, shard in self._frozen_shards_with_sources():
            if stored.source in factors:
                left, right = factors[stored.source]
                shards.append(replace(shard, compute=partial(self._merge, stored, parameter, left, right)))
            else:
                shards.append(shard)
        return shards

    def _parameters(self) -> dict[str, Tensor]:
        """The model's tensors, by the names that they had before the adapters came."""
        return {name.replace(".base_layer.", "."): tensor for name, tensor in tensors_of(self._model).items()}

    def _frozen_shards_with_sources(self) -> Iterator[tuple[StoredWeight, Tensor, Shard]]:
        parameters = self._parameters()
        for stored in self._frozen_weights:
            parameter = parameters[stored.source]
            if shard := local_shard(stored, parameter, optimizer_state.local(parameter)):
                yield stored, parameter, shard

    def _merge(self, stored: StoredWeight, parameter: Tensor, left: Tensor, right: Tensor) -> Tensor:
        merged_rows = torch.addmm(optimizer_state.local(parameter).float(), left, right, alpha=self._scale)
        shard = local_shard(stored, parameter, merged_rows)
        assert shard, "it has the rows that the frozen weight has"
        return shard.tensor


def _factors(layer: Any, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Gathers a layer's adapter, as two matrices whose product has this rank's rows of `weight`."""
    lora_a = layer.lora_A[ADAPTER_NAME].weight.full_tensor()  # [rank, in]
    lora_b = layer.lora_B[ADAPTER_NAME].weight.full_tensor()  # [out, rank]
    left, right = (lora_a.T, lora_b.T) if layer.fan_in_fan_out else (lora_b, lora_a)
    start = first_row(weight)
    return left[start : start + len(optimizer_state.local(weight))].clone(), right
