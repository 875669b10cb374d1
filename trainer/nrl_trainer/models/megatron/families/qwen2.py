"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from typing import Any

from nrl_trainer.models.megatron import weight_rules
from nrl_trainer.models.megatron.description import (
    DecoderLayer,
    GroupedQueryAttention,
    ModelDescription,
    refuse_settings,
)

MODEL_TYPES = ("qwen2",)


def describe(config: Any) -> ModelDescription:
    refuse_settings(config, "attention_bias", "mlp_bias", "sliding_window")
    return ModelDescription(
        config,
        layers=[DecoderLayer()] * config.num_hidden_layers,
        rules=[*weight_rules.llama(config), weight_rules.qkv(config, "bias")],
        attention=GroupedQueryAttention(qkv_bias=True),
    )
