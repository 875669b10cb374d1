"""GLM-4.5 to 4.7: grouped-query attention of which RoPE turns a part, and DeepSeek-V3's experts."""

from typing import Any

from nrl_trainer.models.megatron import weight_rules
from nrl_trainer.models.megatron.description import (
    GroupedQueryAttention,
    ModelDescription,
)
from nrl_trainer.models.megatron.families import deepseek_v3

MODEL_TYPES = ("glm4_moe",)


def describe(config: Any) -> ModelDescription:
    return ModelDescription(
        config,
        layers=deepseek_v3.layers(config),
        rules=[
            *weight_rules.llama(config),
            weight_rules.qkv(config, "bias"),
            *weight_rules.QK_NORMS,
            *deepseek_v3.EXPERT_RULES,
        ],
        attention=GroupedQueryAttention(qkv_bias=config.attention_bias, qk_norm=config.use_qk_norm),
        experts=deepseek_v3.experts(config),
        rotary_share=config.rope_parameters.get("partial_rotary_factor", 1.0),
    )
