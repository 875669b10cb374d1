"""Sizes that a transformers config may leave implicit."""

from typing import Any


def head_size(config: Any) -> int:
    """The dimension of one attention head."""
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
