"""LoRA on Megatron's parallel linear layers, with the adapters that PEFT would give the Hugging Face model.

A fused layer gets an adapter for each weight within it. Tensor parallelism splits the factor on the side on which it
splits the layer, and the ranks exchange only the few numbers between the two factors:

    column-parallel   this rank's tokens ──A──> all-gather ──B's rows──> this rank's outputs
    row-parallel      this rank's inputs ──A's columns──> reduce-scatter ──B──> this rank's tokens
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn

from nrl_api.spec.training import Lora
from nrl_trainer.backends.adapters import initial_lora_a
from nrl_trainer.backends.megatron import layers
from nrl_trainer.backends.megatron.frozen_weights import frozen_shards, shards_of_frozen
from nrl_trainer.backends.megatron.mapping import Placement, RowBlock, WeightMapping
from nrl_trainer.backends.megatron.model import Stage
from nrl_trainer.models.lora import adaptable_layers, stored_name, target_names
from nrl_trainer.models.megatron.weight_rules import TensorSplit
from nrl_trainer.weights.shards import Shard


class ParallelAdapter(nn.Module):
    """This rank's part of the adapter of one Hugging Face layer, whose rows of `weight` are `blocks`."""

    output_columns: Tensor

    def __init__(self, layer_name: str, weight: Tensor, split: TensorSplit, blocks: list[RowBlock], lora: Lora) -> None:
        super().__init__()
        self.layer_name = layer_name
        self.blocks = blocks
        self.scale = lora.alpha / lora.rank
        self.dropout = nn.Dropout(lora.dropout or 0.0).eval()
        self._splits_a = split is TensorSplit.COLUMNS
        self._splits_b = split in (TensorSplit.ROWS, TensorSplit.HEADS)
        rows = [row for block in blocks for row in block.rows]
        self.register_buffer("output_columns", torch.tensor(rows, device=weight.device), persistent=False)
        self.lora_a = _factor((lora.rank, weight.shape[1]), weight, is_split=self._splits_a)
        self.lora_b = _factor((len(rows), lora.rank), weight, is_split=self._splits_b)

    def forward(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        """Returns the frozen layer's `outputs` with the adapter's added."""
        low_rank = nn.functional.linear(self.dropout(inputs), self.lora_a)
        if self._splits_a:
            low_rank = tensor_parallel.reduce_scatter_to_sequence_parallel_region(low_rank)
        elif self._splits_b:
            low_rank = tensor_parallel.gather_from_sequence_parallel_region(low_rank)
        change = nn.functional.linear(low_rank, self.lora_b) * self.scale
        return outputs.index_add(-1, self.output_columns, change)

    def rows_of_b(self) -> list[range]:
        """For each block, its rows of `lora_b`."""
        starts = accumulate((len(block.rows) for block in self.blocks), initial=0)
        return [range(start, start + len(block.rows)) for start, block in zip(starts, self.blocks, strict=False)]

    def placements(self) -> dict[Tensor, Placement]:
        """Places both factors within the weights of PEFT's file."""
        rank, width = self.lora_a.shape
        output_size, input_size = self.blocks[0].global_shape
        is_later_tp_rank = parallel_state.get_tensor_model_parallel_rank() > 0
        a_block = RowBlock(
            stored_name(self.layer_name, "A"),
            global_shape=(rank, input_size),
            offsets=(0, self.blocks[0].offsets[1]),
            rows=range(rank),
            width=width,
            is_replica=is_later_tp_rank and not self._splits_a,
        )
        b_blocks = [
            RowBlock(
                stored_name(self.layer_name, "B"),
                global_shape=(output_size, rank),
                offsets=(block.offsets[0], 0),
                rows=rows,
                width=rank,
                is_replica=is_later_tp_rank and not self._splits_b,
            )
            for block, rows in zip(self.blocks, self.rows_of_b(), strict=True)
        ]
        return {
            self.lora_a: Placement(TensorSplit.COLUMNS if self._splits_a else TensorSplit.NONE, [a_block]),
            self.lora_b: Placement(TensorSplit.ROWS if self._splits_b else TensorSplit.NONE, b_blocks),
        }


def add_adapters(
    stages: Sequence[Stage], placements: Mapping[Tensor, Placement], mapping: WeightMapping, meta_model: Any, lora: Lora
) -> dict[ParallelAdapter, Tensor]:
    """Freezes the stages, and adds adapters. Returns those, each with the weight of the layer that it adapts."""
    targets = set(target_names(lora, adaptable_layers(meta_model)))
    weight_by_adapter: dict[ParallelAdapter, Tensor] = {}
    for stage in stages:
        stage.module.requires_grad_(False)
        if stage.module.pre_process:
            # Megatron's recomputation gives no gradient to a layer whose input needs none.
            stage.module.embedding.register_forward_hook(_requiring_grad)
        for layer in list(stage.module.decoder.modules()):
            weight = dict(layer.named_parameters(recurse=False)).get("weight")
            if weight is None:
                continue
            split, blocks = placements[weight]
            adapters = []
            for hf_name in dict.fromkeys(block.name for block in blocks):
                if (layer_name := mapping.module_name(hf_name)) in targets:
                    own_blocks = [block for block in blocks if block.name == hf_name]
                    adapters.append(ParallelAdapter(layer_name, weight, split, own_blocks, lora))
            if adapters:
                layer.add_module("adapters", nn.ModuleList(adapters))
                layer.register_forward_hook(_with_adapters)
                weight_by_adapter |= dict.fromkeys(adapters, weight)
    return weight_by_adapter


class MegatronAdapters:
    """The adapters of one rank's stages, and the frozen weights under them."""

    def __init__(
        self,
        weight_by_adapter: Mapping[ParallelAdapter, Tensor],
        placements: Mapping[Tensor, Placement],
        tower_shards: list[Shard],
        main_ranges: Callable[[], Iterable[tuple[Tensor, Tensor, int]]],
    ) -> None:
        """`main_ranges` yields each parameter with this rank's range of its float32 copy, and where that starts."""
        self._weight_by_adapter = weight_by_adapter
        self._placements = placements
        self._tower_shards = tower_shards
        self._main_ranges = main_ranges

    @torch.no_grad()
    def initialize(self, shards: Iterable[Shard], seed: int) -> None:
        """Fills the shards of each A with the numbers that any other layout or backend gives it. Each B stays zero."""
        layer_names = {stored_name(adapter.layer_name, "A"): adapter.layer_name for adapter in self._weight_by_adapter}
        for shard in shards:
            if shard.name in layer_names:
                shard.tensor.copy_(initial_lora_a(layer_names[shard.name], shard.global_shape, seed)[shard.slices])

    def set_dropout(self, enabled: bool) -> None:
        for adapter in self._weight_by_adapter:
            adapter.dropout.train(enabled)

    def frozen_shards(self) -> list[Shard]:
        """The shards of the base model."""
        return frozen_shards(self._placements) + self._tower_shards

    @torch.no_grad()
    def merged_shards(self) -> list[Shard]:
        """The base model's shards, each of which adds its adapter only as it is read. All ranks call this together."""
        factors = self._float32_factors()
        merged = []
        for adapter, weight in self._weight_by_adapter.items():
            for block, rows in zip(adapter.blocks, adapter.rows_of_b(), strict=True):
                (shard,) = shards_of_frozen(weight, block)
                lora_b = factors[adapter.lora_b][rows.start : rows.stop]
                merge = partial(_merged, shard.tensor, lora_b, factors[adapter.lora_a], adapter.scale)
                merged.append(replace(shard, compute=merge))
        merged_names = {shard.name for shard in merged}
        return merged + [shard for shard in self.frozen_shards() if shard.name not in merged_names]

    def _float32_factors(self) -> dict[Tensor, Tensor]:
        """Gathers the optimizer's copy of each factor from the data-parallel ranks. The model's own may be rounded."""
        parameters = [factor for adapter in self._weight_by_adapter for factor in (adapter.lora_a, adapter.lora_b)]
        sizes = [parameter.numel() for parameter in parameters]
        joined = torch.zeros(sum(sizes), device=parameters[0].device)
        flat_factors: dict[Tensor, Tensor] = dict(zip(parameters, joined.split(sizes), strict=True))
        for parameter, main_range, start in self._main_ranges():
            flat_factors[parameter][start : start + len(main_range)] = main_range
        dist.all_reduce(joined, group=parallel_state.get_data_parallel_group(with_context_parallel=True))
        return {parameter: flat.view(parameter.shape) for parameter, flat in flat_factors.items()}


def _factor(shape: tuple[int, int], weight: Tensor, *, is_split: bool) -> nn.Parameter:
    """A factor of zeros, with the device and the precision of `weight`."""
    factor = layers.split_parameter(*shape) if is_split else nn.Parameter(torch.empty(shape))
    if not is_split:
        layers.sum_gradient_over_tp(factor)
    factor.data = weight.new_zeros(shape)
    return factor


def _requiring_grad(_embedding: Any, _inputs: object, embedded: Tensor) -> Tensor:
    return embedded.detach().requires_grad_(torch.is_grad_enabled())


def _with_adapters(
    layer: Any, inputs: tuple[Tensor, ...], output_and_bias: tuple[Tensor, Tensor | None]
) -> tuple[Tensor, Tensor | None]:
    output, bias = output_and_bias
    for adapter in layer.adapters:
        output = adapter(inputs[0], output)
    return output, bias


def _merged(frozen: Tensor, lora_b: Tensor, lora_a: Tensor, scale: float) -> Tensor:
    return torch.addmm(frozen.float(), lora_b, lora_a, alpha=scale)
