"""For each parameter of a Megatron model, the Hugging Face weights that it holds and how tensor parallelism cuts it."""

from dataclasses import dataclass
from enum import Enum, auto

from nrl_trainer.models.megatron_families import MegatronFamily


class TensorSplit(Enum):
    """How tensor parallelism divides a parameter."""

    NONE = auto()
    ROWS = auto()  # A rank has its share of each weight's rows, one weight below the other.
    COLUMNS = auto()
    VOCABULARY = auto()  # As ROWS, with padding after the last token.
    HEADS = auto()  # For each of a rank's key heads: its query heads, the key, the value.


@dataclass(frozen=True)
class WeightRule:
    """Maps one kind of Megatron parameter to the Hugging Face weights that are fused in it."""

    megatron_name: str  # A regular expression, which matches under Megatron's own layers and Transformer Engine's.
    hf_names: tuple[str, ...]  # Templates, which may have `{layer}`, `{expert}` and `{head}`.
    split: TensorSplit


def _layer_rule(megatron_name: str, split: TensorSplit, *hf_names: str) -> WeightRule:
    """A rule whose names are relative to a transformer layer."""
    pattern = rf"decoder\.layers\.(?P<layer>\d+)\.(?:{megatron_name})"
    return WeightRule(pattern, tuple(f"model.layers.{{layer}}.{name}" for name in hf_names), split)


def _expert_rule(megatron_name: str, split: TensorSplit, *hf_names: str) -> WeightRule:
    """A rule whose names are relative to an expert. Grouped experts have their number after `weight`."""
    pattern = rf"mlp\.experts\.(?:local_experts\.(?P<expert>\d+)\.)?{megatron_name}\.weight(?P<grouped>\d+)?"
    return _layer_rule(pattern, split, *(f"mlp.experts.{{expert}}.{name}.weight" for name in hf_names))


_LLAMA = (
    WeightRule("embedding.word_embeddings.weight", ("model.embed_tokens.weight",), TensorSplit.VOCABULARY),
    WeightRule("output_layer.weight", ("{head}.weight",), TensorSplit.VOCABULARY),
    WeightRule("score.weight", ("score.weight",), TensorSplit.NONE),  # A critic's.
    WeightRule("decoder.final_norm.weight", ("model.norm.weight",), TensorSplit.NONE),
    _layer_rule(
        "input_layernorm.weight|self_attention.linear_qkv.layer_norm_weight", TensorSplit.NONE, "input_layernorm.weight"
    ),
    _layer_rule(
        "self_attention.linear_qkv.weight",
        TensorSplit.HEADS,
        "self_attn.q_proj.weight",
        "self_attn.k_proj.weight",
        "self_attn.v_proj.weight",
    ),
    _layer_rule("self_attention.linear_proj.weight", TensorSplit.COLUMNS, "self_attn.o_proj.weight"),
    _layer_rule(
        "pre_mlp_layernorm.weight|mlp.linear_fc1.layer_norm_weight", TensorSplit.NONE, "post_attention_layernorm.weight"
    ),
    _layer_rule("mlp.linear_fc1.weight", TensorSplit.ROWS, "mlp.gate_proj.weight", "mlp.up_proj.weight"),
    _layer_rule("mlp.linear_fc2.weight", TensorSplit.COLUMNS, "mlp.down_proj.weight"),
)
_QKV_BIAS = (
    _layer_rule(
        "self_attention.linear_qkv.bias",
        TensorSplit.HEADS,
        "self_attn.q_proj.bias",
        "self_attn.k_proj.bias",
        "self_attn.v_proj.bias",
    ),
)
_QK_NORM = (
    _layer_rule("self_attention.q_layernorm.weight", TensorSplit.NONE, "self_attn.q_norm.weight"),
    _layer_rule("self_attention.k_layernorm.weight", TensorSplit.NONE, "self_attn.k_norm.weight"),
)
_EXPERTS = (
    _layer_rule("mlp.router.weight", TensorSplit.NONE, "mlp.gate.weight"),
    _expert_rule("linear_fc1", TensorSplit.ROWS, "gate_proj", "up_proj"),
    _expert_rule("linear_fc2", TensorSplit.COLUMNS, "down_proj"),
)


def rules_for(family: MegatronFamily) -> list[WeightRule]:
    """The rules that cover every parameter of a model of this family."""
    rules = list(_LLAMA)
    if family.qkv_bias:
        rules += _QKV_BIAS
    if family.qk_norm:
        rules += _QK_NORM
    if family.experts:
        rules += _EXPERTS
    return rules
