"""GLM-4.7-Flash: DeepSeek-V3, with a config that lists the layers that have experts."""

from typing import Any

from nrl_trainer.models.megatron.description import (
    DecoderLayer,
    ModelDescription,
)
from nrl_trainer.models.megatron.families import deepseek_v3

MODEL_TYPES = ("glm4_moe_lite",)


def describe(config: Any) -> ModelDescription:
    return ModelDescription(
        config,
        layers=[DecoderLayer(has_experts=mlp_type == "sparse") for mlp_type in config.mlp_layer_types],
        rules=deepseek_v3.RULES,
        attention=deepseek_v3.attention(config),
        experts=deepseek_v3.experts(config),
    )
