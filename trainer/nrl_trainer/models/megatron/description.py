"""The terms in which a family describes its models. The defaults are Llama's."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nrl_trainer.models.megatron.weight_rules import WeightRule


class UnsupportedModel(Exception):
    """Megatron would not compute what the config describes. The message is the reason."""


def refuse_settings(config: Any, *settings: str) -> None:
    """Raises `UnsupportedModel` if the config turns one of these settings on."""
    for setting in settings:
        if getattr(config, setting, None):
            raise UnsupportedModel(f"this model's config sets {setting}")


@dataclass(frozen=True)
class DecoderLayer:
    """Which of the model's parts one layer is made of."""

    has_experts: bool = False  # In place of one MLP.
    has_window: bool = False
    has_delta_net: bool = False  # In place of attention.


@dataclass(frozen=True)
class GroupedQueryAttention:
    """Attention in which several query heads may share a key and a value."""

    qkv_bias: bool = False
    qk_norm: bool = False
    output_gate: bool = False
    sinks: bool = False
    window: int | None = None  # Of the layers that have one. It counts a token itself too.


@dataclass(frozen=True)
class LatentAttention:
    """Multi-head latent attention (MLA), which makes all heads' keys and values of one small vector."""

    query_rank: int | None  # None if the queries are not compressed.
    kv_rank: int
    unrotated_size: int  # The part of a query or key head that has no rotary embedding.
    rotated_size: int
    value_size: int
    interleaved_rope: bool  # A frequency rotates two neighbouring numbers, and not one of each half.
    softmax_scale: float
    norm_eps: float


@dataclass(frozen=True)
class DeltaNet:
    """A gated delta net: linear attention after a short causal convolution."""

    key_heads: int
    key_size: int
    values_per_key: int  # The value heads of each key head.
    value_size: int
    kernel_size: int


@dataclass(frozen=True)
class SigmoidRouting:
    """A router that scores each expert by itself. A bias, which is never trained, counts only for the choice."""

    scale: float  # Multiplies the chosen experts' weights.
    groups: int | None = None  # If set, the experts form this many groups,
    groups_per_token: int | None = None  # and a token chooses within this many of them.


@dataclass(frozen=True)
class Experts:
    """A mixture of experts."""

    count: int
    per_token: int
    size: int  # The hidden units of one.
    normalized: bool = True  # The weights of a token's experts are scaled to a sum of 1.
    sigmoid_routing: SigmoidRouting | None = None  # Without it, the weights come from a softmax.
    shared_size: int | None = None  # The hidden units of an MLP that every token goes through as well.
    shared_gate: bool = False
    # If set, a unit is `quick_gelu(gate) * (up + 1)` of inputs clamped to this, and not `silu(gate) * up`.
    clamp: float | None = None
    interleaved: bool = False  # The first matrix has a row of the gate, then one of the up projection, and so on.


@dataclass(frozen=True)
class ModelDescription:
    """A model's layers, and which of its files' weights each parameter holds."""

    config: Any  # The language model's transformers config, for the sizes that all families name alike.
    layers: Sequence[DecoderLayer]
    rules: Sequence[WeightRule]  # Of several for one parameter, the first applies whose weights the files have.
    attention: GroupedQueryAttention | LatentAttention = field(default_factory=GroupedQueryAttention)
    delta_net: DeltaNet | None = None
    experts: Experts | None = None
    rotary_share: float = 1.0  # The share of a head that the rotary embedding turns.
    zero_centered_norms: bool = False  # A norm multiplies by one plus its weight.
    biases: bool = False  # Every linear layer within a decoder layer has one, and so has the router.
    # What the language model's weights may begin with in the files. The first is its name in transformers' module.
    prefixes: Sequence[str] = ("model",)
    tower_prefix: str | None = None  # What the weights of a vision tower begin with. It is not trained.

    @property
    def has_experts(self) -> bool:
        return any(layer.has_experts for layer in self.layers)

    @property
    def has_delta_nets(self) -> bool:
        return any(layer.has_delta_net for layer in self.layers)

    @property
    def has_one_naming(self) -> bool:
        """Whether the files of all such models name their weights alike."""
        return len(self.prefixes) == 1 and len({rule.megatron_name for rule in self.rules}) == len(self.rules)

    @property
    def context_parallel_obstacle(self) -> str | None:
        """Why several ranks cannot split a sample, or None. Only Transformer Engine's plain attention does that."""
        if self.has_delta_nets:
            return "it has recurrent layers"
        if isinstance(self.attention, LatentAttention):
            return "it has latent attention"
        if self.attention.sinks:
            return "its attention has sinks"
        if self.attention.window:
            return "its attention has a sliding window"
        return None
