"""The model families that the Megatron backend trains.

Nothing here imports Megatron, so preflight can refuse a model before any worker starts. The names of each family's
weights are in `backends/megatron/weight_rules.py`.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class MegatronFamily:
    """What a family's layers have beyond Llama's."""

    qkv_bias: bool = False
    qk_norm: bool = False
    experts: bool = False


FAMILIES = {  # By the config's `model_type`.
    "llama": MegatronFamily(),
    "qwen2": MegatronFamily(qkv_bias=True),
    "qwen3": MegatronFamily(qk_norm=True),
    "qwen3_moe": MegatronFamily(qk_norm=True, experts=True),
}


def unsupported_reason(config: Any) -> str | None:
    """Why Megatron would not compute the model that this transformers config describes, or None if it would."""
    if config.model_type not in FAMILIES:
        return f"it trains {', '.join(FAMILIES)}, and this model is {config.model_type}"
    for setting in ("attention_bias", "mlp_bias", "sliding_window"):
        if getattr(config, setting, None):
            return f"this model's config sets {setting}"
    if config.hidden_act != "silu":
        return f"this model's activation is {config.hidden_act}, not silu"
    return None


def expert_layers(config: Any) -> list[bool]:
    """For each layer, whether it has experts in place of one MLP."""
    return [
        FAMILIES[config.model_type].experts
        and config.num_experts > 0
        and layer not in config.mlp_only_layers
        and (layer + 1) % config.decoder_sparse_step == 0
        for layer in range(config.num_hidden_layers)
    ]
