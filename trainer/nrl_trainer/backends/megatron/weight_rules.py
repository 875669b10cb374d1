"""The families that Megatron trains, and how each names and splits its weights."""

from dataclasses import dataclass
from enum import Enum, auto

from nrl_trainer.models.megatron_families import MegatronFamily


class Split(Enum):
    """How tensor parallelism shares out a parameter."""

    NONE = auto()
    ROWS = auto()  # A rank has its share of each weight's rows, one weight below the other.
    COLUMNS = auto()
    VOCABULARY = auto()  # As ROWS, with padding after the last token.
    HEADS = auto()  # For each of a rank's key heads: its query heads, the key, the value.


@dataclass(frozen=True)
class WeightRule:
    """`ours` matches a parameter under Megatron's own layers or Transformer Engine's, and `theirs` are its weights."""

    ours: str
    theirs: tuple[str, ...]
    split: Split


def _layer(ours: str, split: Split, *theirs: str) -> WeightRule:
    pattern = rf"decoder\.layers\.(?P<layer>\d+)\.(?:{ours})"
    return WeightRule(pattern, tuple(f"model.layers.{{layer}}.{name}" for name in theirs), split)


def _expert(ours: str, split: Split, *theirs: str) -> WeightRule:
    pattern = rf"mlp\.experts\.(?:local_experts\.(?P<expert>\d+)\.)?{ours}\.weight(?P<grouped>\d+)?"
    return _layer(pattern, split, *(f"mlp.experts.{{expert}}.{name}.weight" for name in theirs))


_LLAMA = (
    WeightRule("embedding.word_embeddings.weight", ("model.embed_tokens.weight",), Split.VOCABULARY),
    WeightRule("output_layer.weight", ("{head}.weight",), Split.VOCABULARY),
    WeightRule("score.weight", ("score.weight",), Split.NONE),  # A critic's.
    WeightRule("decoder.final_norm.weight", ("model.norm.weight",), Split.NONE),
    _layer("input_layernorm.weight|self_attention.linear_qkv.layer_norm_weight", Split.NONE, "input_layernorm.weight"),
    _layer("self_attention.linear_qkv.weight", Split.HEADS, *(f"self_attn.{part}_proj.weight" for part in "qkv")),
    _layer("self_attention.linear_proj.weight", Split.COLUMNS, "self_attn.o_proj.weight"),
    _layer("pre_mlp_layernorm.weight|mlp.linear_fc1.layer_norm_weight", Split.NONE, "post_attention_layernorm.weight"),
    _layer("mlp.linear_fc1.weight", Split.ROWS, "mlp.gate_proj.weight", "mlp.up_proj.weight"),
    _layer("mlp.linear_fc2.weight", Split.COLUMNS, "mlp.down_proj.weight"),
)
_QKV_BIAS = (_layer("self_attention.linear_qkv.bias", Split.HEADS, *(f"self_attn.{part}_proj.bias" for part in "qkv")),)
_QK_NORM = tuple(
    _layer(f"self_attention.{part}_layernorm.weight", Split.NONE, f"self_attn.{part}_norm.weight") for part in "qk"
)
_EXPERTS = (
    _layer("mlp.router.weight", Split.NONE, "mlp.gate.weight"),
    _expert("linear_fc1", Split.ROWS, "gate_proj", "up_proj"),
    _expert("linear_fc2", Split.COLUMNS, "down_proj"),
)


def rules_for(family: MegatronFamily) -> tuple[WeightRule, ...]:
    return _LLAMA + _QKV_BIAS * family.qkv_bias + _QK_NORM * family.qk_norm + _EXPERTS * family.experts
