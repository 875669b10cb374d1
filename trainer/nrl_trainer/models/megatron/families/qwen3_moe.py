"""Qwen3-MoE: Qwen3 with experts in some or all layers."""

from typing import Any

from nrl_trainer.models.megatron import weight_rules
from nrl_trainer.models.megatron.description import (
    DecoderLayer,
    Experts,
    GroupedQueryAttention,
    ModelDescription,
    refuse_settings,
)

MODEL_TYPES = ("qwen3_moe",)


def describe(config: Any) -> ModelDescription:
    refuse_settings(config, "attention_bias", "mlp_bias", "sliding_window")
    return ModelDescription(
        config,
        layers=[DecoderLayer(has_experts=has_experts(config, layer)) for layer in range(config.num_hidden_layers)],
        rules=[*weight_rules.llama(config), *weight_rules.QK_NORMS, *weight_rules.EXPERTS],
        attention=GroupedQueryAttention(qk_norm=True),
        experts=Experts(
            count=config.num_experts,
            per_token=config.num_experts_per_tok,
            size=config.moe_intermediate_size,
            normalized=config.norm_topk_prob,
        ),
    )


def has_experts(config: Any, layer: int) -> bool:
    is_sparse_step = (layer + 1) % config.decoder_sparse_step == 0
    return bool(config.num_experts and is_sparse_step and layer not in config.mlp_only_layers)
