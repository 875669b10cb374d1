"""Rules that say which Hugging Face weights a Megatron parameter holds, and those that most families share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from nrl_trainer.models.dimensions import head_size


class TensorSplit(Enum):
    """How tensor parallelism divides a parameter."""

    NONE = auto()
    # A rank has its share of each weight's rows, one weight below the other. A weight that is named twice has two
    # halves, which are shared out each by itself.
    ROWS = auto()
    COLUMNS = auto()
    VOCABULARY = auto()  # As ROWS, with padding after the last token.
    HEADS = auto()  # For each of a rank's key heads, the parameter has one of each of the rule's `runs`.


class StoredForm(Enum):
    """The axes that the files give to a matrix."""

    PLAIN = auto()
    STACKED = auto()  # [expert, row, column], and [expert, row] for a bias.
    STACKED_TRANSPOSED = auto()  # [expert, column, row]
    CONVOLUTION = auto()  # [row, 1, column]


@dataclass(frozen=True)
class RowRun:
    """Consecutive rows of a weight. Each key head has such a run, `stride` rows after that of the head before."""

    hf_name: str
    height: int
    start: int = 0  # The first row of the first head's.
    stride: int | None = None  # By default the height.


@dataclass(frozen=True)
class WeightRule:
    """Maps one kind of Megatron parameter to the Hugging Face weights that are fused in it."""

    megatron_name: str  # A regular expression, which matches under Megatron's own layers and Transformer Engine's.
    hf_names: tuple[str, ...]  # Templates, which may have `{model}`, `{layer}`, `{expert}` and `{head}`.
    split: TensorSplit
    form: StoredForm = StoredForm.PLAIN
    runs: tuple[RowRun, ...] = ()  # Under `HEADS`, one for each of `hf_names`.


def layer_rule(megatron_name: str, split: TensorSplit, *hf_names: str) -> WeightRule:
    """A rule whose names are relative to a decoder layer."""
    pattern = rf"decoder\.layers\.(?P<layer>\d+)\.(?:{megatron_name})"
    return WeightRule(pattern, tuple(f"{{model}}.layers.{{layer}}.{name}" for name in hf_names), split)


def heads_rule(megatron_name: str, runs: Sequence[RowRun], form: StoredForm = StoredForm.PLAIN) -> WeightRule:
    """A layer's rule for a parameter that is laid out key head by key head."""
    rule = layer_rule(megatron_name, TensorSplit.HEADS, *(run.hf_name for run in runs))
    return replace(rule, runs=tuple(runs), form=form)


def expert_rule(
    megatron_name: str, split: TensorSplit, *hf_names: str, form: StoredForm = StoredForm.PLAIN
) -> WeightRule:
    """A layer's rule for a parameter of an expert. Grouped experts have their number at the end of the name."""
    pattern = rf"mlp\.experts\.(?:local_experts\.(?P<expert>\d+)\.)?{megatron_name}(?P<grouped>\d+)?"
    return replace(layer_rule(pattern, split, *hf_names), form=form)


# The embedding, the heads, and the norms before each half of a layer. Transformer Engine fuses those into a linear one.
EMBEDDING_AND_NORMS = (
    WeightRule("embedding.word_embeddings.weight", ("{model}.embed_tokens.weight",), TensorSplit.VOCABULARY),
    WeightRule("output_layer.weight", ("{head}.weight",), TensorSplit.VOCABULARY),
    WeightRule("score.weight", ("score.weight",), TensorSplit.NONE),  # A critic's.
    WeightRule("decoder.final_norm.weight", ("{model}.norm.weight",), TensorSplit.NONE),
    layer_rule(
        "input_layernorm.weight|self_attention.linear_qkv.layer_norm_weight", TensorSplit.NONE, "input_layernorm.weight"
    ),
    layer_rule(
        "pre_mlp_layernorm.weight|mlp.linear_fc1.layer_norm_weight", TensorSplit.NONE, "post_attention_layernorm.weight"
    ),
)
ATTENTION_OUTPUT = layer_rule("self_attention.linear_proj.weight", TensorSplit.COLUMNS, "self_attn.o_proj.weight")
QK_NORMS = (
    layer_rule("self_attention.q_layernorm.weight", TensorSplit.NONE, "self_attn.q_norm.weight"),
    layer_rule("self_attention.k_layernorm.weight", TensorSplit.NONE, "self_attn.k_norm.weight"),
)
EXPERTS = (
    layer_rule("mlp.router.weight", TensorSplit.NONE, "mlp.gate.weight"),
    expert_rule(
        "linear_fc1.weight",
        TensorSplit.ROWS,
        "mlp.experts.{expert}.gate_proj.weight",
        "mlp.experts.{expert}.up_proj.weight",
    ),
    expert_rule("linear_fc2.weight", TensorSplit.COLUMNS, "mlp.experts.{expert}.down_proj.weight"),
)


def qkv(config: Any, kind: str = "weight") -> WeightRule:
    """The rule of the fused queries, keys and values. `kind` is `weight` or `bias`."""
    size = head_size(config)
    queries_per_key = config.num_attention_heads // config.num_key_value_heads
    runs = [
        RowRun(f"self_attn.q_proj.{kind}", queries_per_key * size),
        RowRun(f"self_attn.k_proj.{kind}", size),
        RowRun(f"self_attn.v_proj.{kind}", size),
    ]
    return heads_rule(f"self_attention.linear_qkv.{kind}", runs)


def mlp(megatron_name: str = "mlp", hf_name: str = "mlp") -> list[WeightRule]:
    """The rules of a gated MLP: by default a dense layer's, and under other names a shared expert's."""
    gate, up, down = (f"{hf_name}.{projection}_proj.weight" for projection in ("gate", "up", "down"))
    return [
        layer_rule(f"{megatron_name}.linear_fc1.weight", TensorSplit.ROWS, gate, up),
        layer_rule(f"{megatron_name}.linear_fc2.weight", TensorSplit.COLUMNS, down),
    ]


def llama(config: Any) -> list[WeightRule]:
    """The rules of all parameters that Llama has."""
    return [*EMBEDDING_AND_NORMS, qkv(config), ATTENTION_OUTPUT, *mlp()]
