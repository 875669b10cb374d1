"""DeepSeek-V3 and R1: latent attention, and after a few dense layers sigmoid routing beside a shared expert."""

import math
from typing import Any

from nrl_trainer.models.megatron import weight_rules
from nrl_trainer.models.megatron.description import (
    DecoderLayer,
    Experts,
    LatentAttention,
    ModelDescription,
    SigmoidRouting,
    UnsupportedModel,
    refuse_settings,
)
from nrl_trainer.models.megatron.weight_rules import (
    TensorSplit,
    layer_rule,
)

MODEL_TYPES = ("deepseek_v3",)
EXPERT_RULES = (
    *weight_rules.EXPERTS,
    *weight_rules.mlp("mlp.shared_experts", "mlp.shared_experts"),
    layer_rule("mlp.router.expert_bias", TensorSplit.NONE, "mlp.gate.e_score_correction_bias"),
)
RULES = (
    *weight_rules.EMBEDDING_AND_NORMS,
    layer_rule("self_attention.linear_q.weight", TensorSplit.ROWS, "self_attn.q_proj.weight"),
    layer_rule("self_attention.linear_q_down.weight", TensorSplit.NONE, "self_attn.q_a_proj.weight"),
    layer_rule("self_attention.q_norm.weight", TensorSplit.NONE, "self_attn.q_a_layernorm.weight"),
    layer_rule("self_attention.linear_q_up.weight", TensorSplit.ROWS, "self_attn.q_b_proj.weight"),
    layer_rule("self_attention.linear_kv_down.weight", TensorSplit.NONE, "self_attn.kv_a_proj_with_mqa.weight"),
    layer_rule("self_attention.kv_norm.weight", TensorSplit.NONE, "self_attn.kv_a_layernorm.weight"),
    layer_rule("self_attention.linear_kv_up.weight", TensorSplit.ROWS, "self_attn.kv_b_proj.weight"),
    weight_rules.ATTENTION_OUTPUT,
    *weight_rules.mlp(),
    *EXPERT_RULES,
)
_LATENT_NORM_EPS = 1e-6  # transformers does not give these norms the config's `rms_norm_eps`.


def describe(config: Any) -> ModelDescription:
    return ModelDescription(config, layers(config), RULES, attention=attention(config), experts=experts(config))


def layers(config: Any) -> list[DecoderLayer]:
    dense_layers = config.first_k_dense_replace
    return [DecoderLayer(has_experts=layer >= dense_layers) for layer in range(config.num_hidden_layers)]


def attention(config: Any) -> LatentAttention:
    refuse_settings(config, "attention_bias")
    return LatentAttention(
        query_rank=config.q_lora_rank,
        kv_rank=config.kv_lora_rank,
        unrotated_size=config.qk_nope_head_dim,
        rotated_size=config.qk_rope_head_dim,
        value_size=config.v_head_dim,
        interleaved_rope=bool(config.rope_interleave),
        softmax_scale=(config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5 * _yarn_gain(config) ** 2,
        norm_eps=_LATENT_NORM_EPS,
    )


def experts(config: Any) -> Experts:
    if not config.n_shared_experts:
        raise UnsupportedModel("this model has no shared expert")
    routing = SigmoidRouting(config.routed_scaling_factor)
    if config.topk_group < config.n_group:
        routing = SigmoidRouting(config.routed_scaling_factor, config.n_group, config.topk_group)
    return Experts(
        count=config.n_routed_experts,
        per_token=config.num_experts_per_tok,
        size=config.moe_intermediate_size,
        normalized=bool(config.norm_topk_prob),
        sigmoid_routing=routing,
        shared_size=config.n_shared_experts * config.moe_intermediate_size,
    )


def _yarn_gain(config: Any) -> float:
    """The factor by which a stretched context scales all numbers of each query and key."""
    rope = config.rope_parameters
    if rope["rope_type"] == "default" or rope["factor"] <= 1:
        return 1.0
    return 1 + 0.1 * float(rope.get("mscale_all_dim") or 0) * math.log(rope["factor"])
