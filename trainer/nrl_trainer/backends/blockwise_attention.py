"""Causal attention with a soft cap on its scores or with sinks, where PyTorch has no fused kernel for that.

Queries go a block at a time, and the backward pass computes each block's scores again. So memory grows with the length
of a sample, and not with its square. Tensors are [1, head, token, dimension].
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_SCORES_AT_ONCE = 2**26  # Heads × queries × keys.


@dataclass(frozen=True)
class ScoreOptions:
    """What a layer does to its attention scores, besides masking them."""

    soft_cap: float | None = None  # Scores become `soft_cap * tanh(score / soft_cap)`.
    sinks: Tensor | None = None  # [head], the score of an extra key whose value is zero.


def blockwise_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None, *, options: ScoreOptions
) -> Tensor:
    """Returns the output for one sample. The queries are the last of the keys' tokens."""
    _, heads, num_queries, head_size = query.shape
    num_keys = key.shape[2]
    scale = scale or head_size**-0.5
    block_size = max(1, _SCORES_AT_ONCE // (heads * num_keys))
    outputs = []
    start = num_keys - num_queries
    for block in query.split(block_size, dim=2):
        end = start + block.shape[2]
        visible = slice(max(0, start + 1 - window) if window else 0, end)
        arguments = (block, key[:, :, visible], value[:, :, visible], scale, window, options)
        outputs.append(checkpoint(_attend_block, *arguments, use_reentrant=False, preserve_rng_state=False))
        start = end
    return torch.cat(outputs, dim=2)


def causal_mask(num_queries: int, num_keys: int, window: int | None, device: torch.device) -> Tensor:
    """Returns [query, key]: which keys each query may see. The queries are the last of the keys' tokens."""
    causal = torch.ones(num_queries, num_keys, dtype=torch.bool, device=device).tril_(num_keys - num_queries)
    return causal.triu_(num_keys - num_queries + 1 - window) if window else causal


def _attend_block(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, options: ScoreOptions
) -> Tensor:
    _, heads, num_queries, head_size = query.shape
    _, key_heads, num_keys, _ = key.shape
    stacked = query.reshape(key_heads, -1, head_size)  # The heads that share keys, as rows of one query.
    scores = torch.bmm(stacked, key[0].mT).view(heads, num_queries, num_keys).float() * scale
    if options.soft_cap:
        scores = options.soft_cap * torch.tanh(scores / options.soft_cap)
    scores = scores.masked_fill(~causal_mask(num_queries, num_keys, window, query.device), -torch.inf)
    if options.sinks is not None:
        sink_scores = options.sinks.float()[:, None, None].expand(heads, num_queries, 1)
        scores = torch.cat([scores, sink_scores], dim=-1)
    weights = scores.softmax(-1)[..., :num_keys].to(value.dtype)
    return torch.bmm(weights.reshape(key_heads, -1, num_keys), value[0]).view(1, heads, num_queries, -1)
