"""Mixtral: Mistral with experts in all layers."""

from typing import Any

from nrl_trainer.models.megatron import weight_rules
from nrl_trainer.models.megatron.description import (
    DecoderLayer,
    Experts,
    GroupedQueryAttention,
    ModelDescription,
)
from nrl_trainer.models.megatron.weight_rules import (
    TensorSplit,
    expert_rule,
    layer_rule,
)

MODEL_TYPES = ("mixtral",)
_EXPERT = "block_sparse_moe.experts.{expert}"
_EXPERT_RULES = (
    layer_rule("mlp.router.weight", TensorSplit.NONE, "block_sparse_moe.gate.weight"),
    expert_rule("linear_fc1.weight", TensorSplit.ROWS, f"{_EXPERT}.w1.weight", f"{_EXPERT}.w3.weight"),
    expert_rule("linear_fc2.weight", TensorSplit.COLUMNS, f"{_EXPERT}.w2.weight"),
)


def describe(config: Any) -> ModelDescription:
    return ModelDescription(
        config,
        layers=[DecoderLayer(has_experts=True, has_window=bool(config.sliding_window))] * config.num_hidden_layers,
        rules=[*weight_rules.llama(config), *_EXPERT_RULES],
        attention=GroupedQueryAttention(window=config.sliding_window),
        experts=Experts(config.num_local_experts, config.num_experts_per_tok, config.intermediate_size),
    )
