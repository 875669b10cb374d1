"""Qwen3: Llama with a norm on each query and key head."""

from typing import Any

from nrl_trainer.models.megatron import weight_rules
from nrl_trainer.models.megatron.description import (
    DecoderLayer,
    GroupedQueryAttention,
    ModelDescription,
    refuse_settings,
)

MODEL_TYPES = ("qwen3",)


def describe(config: Any) -> ModelDescription:
    refuse_settings(config, "attention_bias", "mlp_bias", "sliding_window")
    return ModelDescription(
        config,
        layers=[DecoderLayer()] * config.num_hidden_layers,
        rules=[*weight_rules.llama(config), *weight_rules.QK_NORMS],
        attention=GroupedQueryAttention(qk_norm=True),
    )
