"""Builds this rank's pipeline stages of a HybridModel. Their weights are all zero."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.tensor_parallel import layers as parallel_layers
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor

from nrl_trainer.backends.megatron import layer_specs, layers, transformer_config
from nrl_trainer.backends.protocol import BackendConfig
from nrl_trainer.devices import DTYPES, device
from nrl_trainer.models.megatron.description import DecoderLayer, Experts, ModelDescription
from nrl_trainer.models.megatron.stages import layers_by_stage

_VOCABULARY_MULTIPLE = 128  # On each rank, for the sake of the matrix kernels.


@dataclass(frozen=True)
class Stage:
    """One pipeline stage. Megatron calls it a model chunk."""

    module: Any  # A `HybridModel`.
    first_layer: int

    def stored_tensors(self) -> dict[str, Tensor]:
        """The tensors that the model's files fill, by name: the parameters, and the biases of sigmoid routers."""
        biases = {name: buffer for name, buffer in self.module.named_buffers() if name.endswith("router.expert_bias")}
        return dict(self.module.named_parameters()) | biases


def build(description: ModelDescription, config: BackendConfig, *, is_tied: bool) -> list[Stage]:
    """Returns this rank's stages, on its device and in the run's precision. Without virtual stages there is one."""
    hf_config = description.config
    layout = config.training.parallelism
    multiple = _VOCABULARY_MULTIPLE * layout.tensor
    # The output layer refuses fused gradient accumulation without Apex, but we never call that layer.
    parallel_layers._grad_accum_fusion_available = True
    megatron_config = transformer_config.build(description, config)
    rope = layers.RotaryEmbedding(hf_config, description.rotary_share, device(config.gpu))
    stage_layers = layers_by_stage(len(description.layers), layout)
    stages = []
    own_indices = range(parallel_state.get_pipeline_model_parallel_rank(), layout.stages, layout.pipeline)
    for virtual_stage, index in enumerate(own_indices):
        module = HybridModel(
            megatron_config,
            layer_specs.stack_spec(description, config, rope.scale),
            vocab_size=math.ceil(hf_config.vocab_size / multiple) * multiple,
            max_sequence_length=hf_config.max_position_embeddings,
            hybrid_layer_pattern=_layer_pattern(description.layers, stage_layers),
            pre_process=index == 0,
            post_process=index == layout.stages - 1,
            share_embeddings_and_output_weights=is_tied,
            position_embedding_type="rope",
            vp_stage=virtual_stage if layout.virtual_stages > 1 else None,
        )
        module.rotary_pos_emb = rope
        _adjust_layers(module, description, rope.scale)
        if config.is_critic and module.post_process:
            module.score = torch.nn.Linear(hf_config.hidden_size, 1, bias=False)
        for parameter in module.parameters():
            parameter.data = parameter.data.to(device(config.gpu), DTYPES[config.precision]).zero_()
        stages.append(Stage(module, stage_layers[index].start))
    return stages


def _layer_pattern(decoder_layers: Sequence[DecoderLayer], stage_layers: Sequence[range]) -> str:
    """The layers in HybridModel's notation, in which `|` parts two stages.

    `*` is attention, `G` a gated delta net, `E` experts, and `-` an MLP.
    """
    symbols = [("G" if layer.has_delta_net else "*") + ("E" if layer.has_experts else "-") for layer in decoder_layers]
    return "|".join("".join(symbols[layer] for layer in stage) for stage in stage_layers)


def _adjust_layers(module: Any, description: ModelDescription, rope_scale: float) -> None:
    """Sets what Megatron's config has no field for."""
    for layer in module.modules():
        if isinstance(layer, SelfAttention):
            layer._yarn_concentration_factor = rope_scale
        elif isinstance(layer, MoELayer):
            layer.router.frozen_expert_bias = True  # Megatron would move it to balance the experts' load.
            if description.experts:
                _adjust_experts(layer.experts, description.experts, has_biases=description.biases)


def _adjust_experts(module: Any, experts: Experts, *, has_biases: bool) -> None:
    is_grouped = not hasattr(module, "local_experts")
    for mlp in [module] if is_grouped else module.local_experts:
        if experts.interleaved:
            mlp.linear_fc1.register_forward_hook(_deinterleave)
        if has_biases and not is_grouped:
            mlp.linear_fc2.register_forward_hook(_copy_output)
    if has_biases:
        for parameter in module.parameters():
            # Megatron would add up a bias's gradient over the tensor-parallel ranks, which hold different experts.
            parameter.sequence_parallel = False


def _copy_output(_layer: Any, _inputs: object, output_and_bias: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Megatron's ungrouped experts add their bias in place, which autograd forbids on the layer's own output."""
    output, bias = output_and_bias
    return output.clone(), bias


def _deinterleave(_layer: Any, _inputs: object, output_and_bias: tuple[Tensor, Tensor | None]) -> tuple[Any, ...]:
    """Puts all gates before all up projections, as Megatron's activation takes them.

    The weight keeps the order of the files, in which a rank's part of it is one rectangular slice.
    """
    return tuple(
        None if tensor is None else torch.cat([tensor[..., 0::2], tensor[..., 1::2]], dim=-1)
        for tensor in output_and_bias
    )
