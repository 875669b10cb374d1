"""Qwen3-Next: gated delta nets with gated attention in every few layers, and experts beside a gated shared one."""

from typing import Any

from nrl_trainer.models.megatron import weight_rules
from nrl_trainer.models.megatron.description import (
    DecoderLayer,
    DeltaNet,
    Experts,
    GroupedQueryAttention,
    ModelDescription,
    refuse_settings,
)
from nrl_trainer.models.megatron.families import qwen3_moe
from nrl_trainer.models.megatron.weight_rules import (
    RowRun,
    StoredForm,
    TensorSplit,
    WeightRule,
    heads_rule,
    layer_rule,
)

MODEL_TYPES = ("qwen3_next",)
ATTENTION = GroupedQueryAttention(qk_norm=True, output_gate=True)


def describe(config: Any) -> ModelDescription:
    refuse_settings(config, "attention_bias")
    net = delta_net(config)
    # The files have these two projections key head by key head already.
    input_runs = [
        RowRun("linear_attn.in_proj_qkvz.weight", 2 * net.key_size + 2 * net.values_per_key * net.value_size),
        RowRun("linear_attn.in_proj_ba.weight", 2 * net.values_per_key),
    ]
    return ModelDescription(
        config,
        layers=[
            DecoderLayer(has_experts=qwen3_moe.has_experts(config, layer), has_delta_net=kind == "linear_attention")
            for layer, kind in enumerate(config.layer_types)
        ],
        rules=rules(config, input_runs),
        attention=ATTENTION,
        delta_net=net,
        experts=experts(config, normalized=config.norm_topk_prob),
        rotary_share=config.rope_parameters.get("partial_rotary_factor", 1.0),
        zero_centered_norms=True,
    )


def delta_net(config: Any) -> DeltaNet:
    return DeltaNet(
        key_heads=config.linear_num_key_heads,
        key_size=config.linear_key_head_dim,
        values_per_key=config.linear_num_value_heads // config.linear_num_key_heads,
        value_size=config.linear_value_head_dim,
        kernel_size=config.linear_conv_kernel_dim,
    )


def experts(config: Any, *, normalized: bool) -> Experts:
    return Experts(
        count=config.num_experts,
        per_token=config.num_experts_per_tok,
        size=config.moe_intermediate_size,
        normalized=normalized,
        shared_size=config.shared_expert_intermediate_size,
        shared_gate=True,
    )


def rules(config: Any, input_runs: list[RowRun]) -> list[WeightRule]:
    """The rules of all parameters, given a key head's runs in the input projection of a delta net."""
    convolution_runs = qkv_runs("linear_attn.conv1d.weight", delta_net(config))
    return [
        *weight_rules.EMBEDDING_AND_NORMS,
        _gated_qkv(config),
        *weight_rules.QK_NORMS,
        weight_rules.ATTENTION_OUTPUT,
        heads_rule("self_attention.linear_in.weight", input_runs),
        heads_rule("self_attention.convolution", convolution_runs, StoredForm.CONVOLUTION),
        layer_rule("self_attention.log_decay_rate", TensorSplit.ROWS, "linear_attn.A_log"),
        layer_rule("self_attention.time_step_bias", TensorSplit.ROWS, "linear_attn.dt_bias"),
        layer_rule("self_attention.output_norm.weight", TensorSplit.NONE, "linear_attn.norm.weight"),
        layer_rule("self_attention.linear_out.weight", TensorSplit.COLUMNS, "linear_attn.out_proj.weight"),
        *weight_rules.mlp(),
        *weight_rules.EXPERTS,
        *weight_rules.mlp("mlp.shared_experts", "mlp.shared_expert"),
        layer_rule("mlp.shared_experts.gate.weight", TensorSplit.NONE, "mlp.shared_expert_gate.weight"),
    ]


def qkv_runs(hf_name: str, net: DeltaNet) -> list[RowRun]:
    """A key head's runs in a weight that has all queries, then all keys, and then all values."""
    all_keys = net.key_heads * net.key_size
    return [
        RowRun(hf_name, net.key_size),
        RowRun(hf_name, net.key_size, start=all_keys),
        RowRun(hf_name, net.values_per_key * net.value_size, start=2 * all_keys),
    ]


def _gated_qkv(config: Any) -> WeightRule:
    """The files have each query head beside its gate. Megatron has a key head's queries, and then their gates."""
    size = config.head_dim
    stride = 2 * size * config.num_attention_heads // config.num_key_value_heads
    queries = [RowRun("self_attn.q_proj.weight", size, start, stride) for start in range(0, stride, 2 * size)]
    gates = [RowRun("self_attn.q_proj.weight", size, start, stride) for start in range(size, stride, 2 * size)]
    key = RowRun("self_attn.k_proj.weight", size)
    value = RowRun("self_attn.v_proj.weight", size)
    return heads_rule("self_attention.linear_qkv.weight", [*queries, *gates, key, value])
