"""Builds this rank's part of a HybridModel from a transformers config. Its weights are all zero."""

import math
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.backends import get_backend
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.tensor_parallel import layers as parallel_layers
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.transformer_layer import (
    MoETransformerLayer,
    TransformerLayer,
    TransformerLayerSubmodules,
)

from nrl_api.errors import UserError
from nrl_api.spec.parallelism import Parallelism
from nrl_trainer.backends.megatron import layers
from nrl_trainer.backends.protocol import BackendConfig
from nrl_trainer.devices import DTYPES, device
from nrl_trainer.models.dimensions import head_size
from nrl_trainer.models.megatron_families import FAMILIES, expert_layers

_VOCABULARY_MULTIPLE = 128  # On each rank, for the sake of the matrix kernels.


def expert_tp_size(layout: Parallelism) -> int:
    """The tensor parallelism within an expert. Experts are small, and compute faster whole."""
    return 1 if layout.expert > 1 else layout.tensor


def has_fused_attention(config: BackendConfig) -> bool:
    """Whether Transformer Engine's attention can run, which takes only half precision."""
    return bool(HAVE_TE) and config.precision == "bfloat16"


def build(hf_config: Any, config: BackendConfig) -> Any:
    """Returns this rank's `HybridModel`, on its device and in the run's precision."""
    layout = config.training.parallelism
    multiple = _VOCABULARY_MULTIPLE * layout.tensor
    # The output layer refuses fused gradient accumulation without Apex, but we never call that layer.
    parallel_layers._grad_accum_fusion_available = True
    model = HybridModel(
        _transformer_config(hf_config, config),
        ModuleSpec(HybridStack, submodules=_stack_submodules(hf_config, config)),
        vocab_size=math.ceil(hf_config.vocab_size / multiple) * multiple,
        max_sequence_length=hf_config.max_position_embeddings,
        hybrid_layer_pattern=_layer_pattern(hf_config, layout.pipeline),
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=hf_config.tie_word_embeddings,
        position_embedding_type="rope",
    )
    rope = layers.RotaryEmbedding(hf_config, device(config.gpu))
    model.rotary_pos_emb = rope
    for layer in model.decoder.layers[::2]:  # The attention layers.
        layer.self_attention._yarn_concentration_factor = rope.scale
    if config.is_critic and parallel_state.is_pipeline_last_stage():
        model.score = torch.nn.Linear(hf_config.hidden_size, 1, bias=False)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(device(config.gpu), DTYPES[config.precision]).zero_()
    return model


def _layer_pattern(hf_config: Any, pp_size: int) -> str:
    """The layers in HybridModel's notation: `*` is attention, `E` experts, `-` an MLP, and `|` parts two stages."""
    symbols = ["*E" if has_experts else "*-" for has_experts in expert_layers(hf_config)]
    per_stage = len(symbols) // pp_size
    stages = ["".join(symbols[start : start + per_stage]) for start in range(0, len(symbols), per_stage)]
    return "|".join(stages)


def _transformer_config(hf_config: Any, config: BackendConfig) -> Any:
    family = FAMILIES[hf_config.model_type]
    layout = config.training.parallelism
    dtype = DTYPES[config.precision]
    options: dict[str, object] = {}
    if any(expert_layers(hf_config)):
        options |= {
            "num_moe_experts": hf_config.num_experts,
            "moe_ffn_hidden_size": hf_config.moe_intermediate_size,
            "moe_router_topk": hf_config.num_experts_per_tok,
            "moe_router_pre_softmax": not hf_config.norm_topk_prob,
            "moe_router_dtype": "fp32",
            "moe_router_load_balancing_type": "none",
            "moe_grouped_gemm": HAVE_TE,
            "moe_permute_fusion": HAVE_TE,
            "moe_router_fusion": HAVE_TE,
        }
    if config.training.recompute_activations:
        options |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 2}
    return TransformerConfig(
        num_layers=2 * hf_config.num_hidden_layers,
        hidden_size=hf_config.hidden_size,
        ffn_hidden_size=hf_config.intermediate_size,
        num_attention_heads=hf_config.num_attention_heads,
        num_query_groups=hf_config.num_key_value_heads,
        kv_channels=head_size(hf_config),
        normalization="RMSNorm",
        layernorm_epsilon=hf_config.rms_norm_eps,
        qk_layernorm=family.qk_norm,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        add_qkv_bias=family.qkv_bias,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        perform_initialization=False,
        use_cpu_initialization=not config.gpu,
        transformer_impl="transformer_engine" if HAVE_TE else "local",
        bias_activation_fusion=config.gpu,
        apply_rope_fusion=HAVE_TE and layout.context == 1,  # It cannot split our angles, which are for each token.
        gradient_accumulation_fusion=HAVE_TE,
        tensor_model_parallel_size=layout.tensor,
        sequence_parallel=layout.tensor > 1,
        pipeline_model_parallel_size=layout.pipeline,
        context_parallel_size=layout.context,
        expert_model_parallel_size=layout.expert,
        expert_tensor_parallel_size=expert_tp_size(layout),
        moe_token_dispatcher_type="alltoall",
        variable_seq_lengths=True,
        calculate_per_token_loss=True,  # Sums gradients over micro-batches and ranks, where the default averages them.
        **options,
    )


def _stack_submodules(hf_config: Any, config: BackendConfig) -> Any:
    """The specs of Megatron's GPT layer, cut into an attention layer and an MLP layer as HybridModel wants it."""
    dense = _gpt_layer_submodules(hf_config, config, None)
    sparse = _gpt_layer_submodules(hf_config, config, getattr(hf_config, "num_experts", None))

    def half(layer_class: type, gpt_layer: Any, *names: str) -> Any:
        submodules = {name: getattr(gpt_layer, name) for name in names}
        return ModuleSpec(layer_class, submodules=TransformerLayerSubmodules(**submodules))

    return HybridStackSubmodules(
        attention_layer=half(TransformerLayer, dense, "input_layernorm", "self_attention", "self_attn_bda"),
        mlp_layer=half(TransformerLayer, dense, "pre_mlp_layernorm", "mlp", "mlp_bda"),
        moe_layer=half(MoETransformerLayer, sparse, "pre_mlp_layernorm", "mlp", "mlp_bda"),
        final_norm=get_backend("transformer_engine").layer_norm() if HAVE_TE else layers.RmsNorm,
    )


def _gpt_layer_submodules(hf_config: Any, config: BackendConfig, experts: int | None) -> Any:
    qk_norm = FAMILIES[hf_config.model_type].qk_norm
    if HAVE_TE:
        layer = gpt_layer_specs.get_gpt_layer_with_transformer_engine_submodules(
            num_experts=experts, moe_grouped_gemm=True, qk_layernorm=qk_norm
        )
    else:
        layer = gpt_layer_specs.get_gpt_layer_local_submodules(num_experts=experts, normalization="RMSNorm")
        layer.input_layernorm = layer.pre_mlp_layernorm = layers.RmsNorm
        if qk_norm:
            layer.self_attention.submodules.q_layernorm = layer.self_attention.submodules.k_layernorm = layers.RmsNorm
    attention = layer.self_attention.submodules
    if has_fused_attention(config):
        attention.core_attention = layers.with_shared_prompts(attention.core_attention)
    elif config.training.parallelism.context > 1:
        raise UserError("spec.training.parallelism.context: with megatron it needs GPUs with bfloat16; use fsdp")
    else:
        attention.core_attention = layers.PackedAttention
    return layer
