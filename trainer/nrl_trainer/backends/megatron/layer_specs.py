"""Chooses the modules of a model's layers: Transformer Engine's, Megatron's own, or ours."""

from functools import partial
from typing import Any

from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import (
    MoETransformerLayer,
    TransformerLayer,
    TransformerLayerSubmodules,
)

from nrl_api.errors import UserError
from nrl_trainer.backends.megatron import layers
from nrl_trainer.backends.megatron.delta_net import GatedDeltaNet
from nrl_trainer.backends.megatron.latent_attention import LatentSelfAttention
from nrl_trainer.backends.protocol import BackendConfig
from nrl_trainer.models.megatron.description import Experts, GroupedQueryAttention, LatentAttention, ModelDescription


def has_fused_attention(description: ModelDescription, config: BackendConfig) -> bool:
    """Whether the model uses Transformer Engine's attention, which takes only half precision."""
    is_plain = isinstance(description.attention, GroupedQueryAttention) and not description.attention.sinks
    return bool(HAVE_TE) and config.precision == "bfloat16" and is_plain


def stack_spec(description: ModelDescription, config: BackendConfig, rope_scale: float) -> Any:
    """The specs of Megatron's GPT layer, cut into an attention layer and an MLP layer as HybridModel wants it."""
    norm = _norm(description)
    dense = _gpt_layer(description, config, None)

    def attention_half(input_norm: Any, self_attention: Any) -> Any:
        submodules = TransformerLayerSubmodules(
            input_layernorm=input_norm, self_attention=self_attention, self_attn_bda=dense.self_attn_bda
        )
        return ModuleSpec(TransformerLayer, submodules=submodules)

    def mlp_half(layer_class: type, gpt_layer: Any) -> Any:
        submodules = TransformerLayerSubmodules(
            pre_mlp_layernorm=gpt_layer.pre_mlp_layernorm, mlp=gpt_layer.mlp, mlp_bda=gpt_layer.mlp_bda
        )
        return ModuleSpec(layer_class, submodules=submodules)

    stack = HybridStackSubmodules(mlp_layer=mlp_half(TransformerLayer, dense), final_norm=norm)
    if isinstance(description.attention, LatentAttention):
        params = {"sizes": description.attention, "rope_scale": rope_scale}
        stack.attention_layer = attention_half(norm, ModuleSpec(LatentSelfAttention, params))
    else:
        _choose_core_attention(dense.self_attention.submodules, description, config)
        stack.attention_layer = attention_half(dense.input_layernorm, dense.self_attention)
    if description.delta_net:
        stack.gdn_layer = attention_half(norm, ModuleSpec(GatedDeltaNet, {"sizes": description.delta_net}))
    if description.experts:
        stack.moe_layer = mlp_half(MoETransformerLayer, _gpt_layer(description, config, description.experts))
    return ModuleSpec(HybridStack, submodules=stack)


def _norm(description: ModelDescription) -> Any:
    if HAVE_TE:
        return layers.PROVIDER.layer_norm()
    return layers.ZeroCenteredRmsNorm if description.zero_centered_norms else layers.RmsNorm


def _gpt_layer(description: ModelDescription, config: BackendConfig, experts: Experts | None) -> Any:
    norm = _norm(description)
    num_experts = experts.count if experts else None
    qk_norm = isinstance(description.attention, GroupedQueryAttention) and description.attention.qk_norm
    if HAVE_TE:
        layer = gpt_layer_specs.get_gpt_layer_with_transformer_engine_submodules(
            num_experts=num_experts, moe_grouped_gemm=True, qk_layernorm=qk_norm
        )
    else:
        layer = gpt_layer_specs.get_gpt_layer_local_submodules(num_experts=num_experts, normalization="RMSNorm")
        layer.input_layernorm = layer.pre_mlp_layernorm = norm
        if qk_norm:
            layer.self_attention.submodules.q_layernorm = layer.self_attention.submodules.k_layernorm = norm

    mlp = layer.mlp.keywords["submodules"]
    if experts and experts.shared_gate:
        mlp.shared_experts = partial(layers.GatedSharedExpert, **mlp.shared_experts.keywords)
    if config.lora and not experts:
        # An adapter takes the norm's output, which a linear layer with a fused norm keeps to itself.
        layer.input_layernorm = layer.pre_mlp_layernorm = norm
        layer.self_attention.submodules.linear_qkv = mlp.linear_fc1 = layers.PROVIDER.column_parallel_linear()
    return layer


def _choose_core_attention(submodules: Any, description: ModelDescription, config: BackendConfig) -> None:
    assert isinstance(description.attention, GroupedQueryAttention)
    if has_fused_attention(description, config):
        submodules.core_attention = layers.with_shared_prompts(submodules.core_attention)
    elif config.training.parallelism.context > 1:
        raise UserError("spec.training.parallelism.context: with megatron it needs GPUs with bfloat16; use fsdp")
    else:
        submodules.core_attention = partial(layers.PackedAttention, has_sinks=description.attention.sinks)
