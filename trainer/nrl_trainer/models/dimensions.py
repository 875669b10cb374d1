"""Sizes that a transformers config may leave implicit."""

import math
from dataclasses import dataclass
from typing import Any

# By the entries of a config's `layer_types`.
_WITHOUT_ATTENTION = {"linear_attention", "conv", "moe", "mlp"}
_WINDOW_FIELDS = {"sliding_attention": "sliding_window", "indexed_attention": "index_topk"}


def head_size(config: Any) -> int:
    """The dimension of one attention head."""
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def num_experts(config: Any) -> int:
    """The routed experts in a layer that has any, or 0 for a dense model."""
    counts = (getattr(config, name, None) for name in ("num_experts", "num_local_experts", "n_routed_experts"))
    return next(filter(None, counts), 0)


def experts_per_token(config: Any) -> int:
    """The routed experts that a token goes to, in a model that has any."""
    counts = (getattr(config, name, None) for name in ("num_experts_per_tok", "top_k_experts", "moe_k"))
    return next(filter(None, counts), 1)


@dataclass(frozen=True)
class AttentionShape:
    """The sizes of one layer's attention."""

    heads: int
    kv_heads: int
    query_head_size: int
    value_head_size: int
    window: int | None  # The most keys that a query sees, if that is limited.
    latent_size: int | None = None  # Under MLA, the numbers that a token's keys and values are compressed to.

    @property
    def width(self) -> int:
        """The width of the queries plus that of the values, over all heads."""
        return self.heads * (self.query_head_size + self.value_head_size)

    def cache_per_token(self, tensor_parallel: int = 1) -> int:
        """The numbers that each worker of an engine caches for a token. Every worker has the whole latent vector."""
        worker_heads = math.ceil(self.kv_heads / tensor_parallel)
        return self.latent_size or worker_heads * (self.query_head_size + self.value_head_size)


def attention_shapes(config: Any) -> list[AttentionShape]:
    """Returns the shape of each layer that has attention, for the config of a text model."""
    if not hasattr(config, "num_attention_heads"):
        return []
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [
        _attention_shape(layer_config, layer_type)
        for layer_config, layer_type in zip(config.per_layer_config, layer_types, strict=False)
        if layer_type not in _WITHOUT_ATTENTION
    ]


def _attention_shape(config: Any, layer_type: str) -> AttentionShape:
    heads = config.num_attention_heads
    latent_rank = getattr(config, "kv_lora_rank", None)
    window_field = _WINDOW_FIELDS.get(layer_type)
    return AttentionShape(
        heads=heads,
        kv_heads=getattr(config, "num_key_value_heads", None) or heads,
        query_head_size=config.qk_nope_head_dim + config.qk_rope_head_dim if latent_rank else head_size(config),
        value_head_size=getattr(config, "v_head_dim", None) or head_size(config),
        window=getattr(config, window_field, None) if window_field else None,
        latent_size=latent_rank + config.qk_rope_head_dim if latent_rank else None,
    )
