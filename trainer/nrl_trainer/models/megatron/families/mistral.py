"""Mistral: Llama with an optional sliding window in all layers."""

from typing import Any

from nrl_trainer.models.megatron import weight_rules
from nrl_trainer.models.megatron.description import (
    DecoderLayer,
    GroupedQueryAttention,
    ModelDescription,
)

MODEL_TYPES = ("mistral",)


def describe(config: Any) -> ModelDescription:
    return ModelDescription(
        config,
        layers=[DecoderLayer(has_window=bool(config.sliding_window))] * config.num_hidden_layers,
        rules=weight_rules.llama(config),
        attention=GroupedQueryAttention(window=config.sliding_window),
    )
