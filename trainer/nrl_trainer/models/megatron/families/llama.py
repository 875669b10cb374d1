"""Llama, with any of its RoPE scalings."""

from typing import Any

from nrl_trainer.models.megatron import weight_rules
from nrl_trainer.models.megatron.description import (
    DecoderLayer,
    ModelDescription,
    refuse_settings,
)

MODEL_TYPES = ("llama",)


def describe(config: Any) -> ModelDescription:
    refuse_settings(config, "attention_bias", "mlp_bias", "sliding_window")
    return ModelDescription(config, [DecoderLayer()] * config.num_hidden_layers, weight_rules.llama(config))
