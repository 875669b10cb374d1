"""Causal attention that stays within each sample of a pack. Tensors are [1, head, token, dimension]."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

_SHORT = 2**18  # Queries × keys.


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: list[int],
    stems: list[int | None] | None = None,
    scale: float | None = None,
    window: int | None = None,
) -> Tensor:
    """A segment also sees its stem, which so gets the gradients of all that continue it.

    There is no mask of the whole pack, so the cost grows with the square of a sample's length and not of the pack's.
    """
    queries, keys, values = (part.split(lengths, dim=2) for part in (query, key, value))
    outputs = []
    for q, k, v, stem in zip(queries, keys, values, stems or [None] * len(lengths), strict=True):
        if stem is not None:
            k, v = torch.cat([keys[stem], k], dim=2), torch.cat([values[stem], v], dim=2)
        # On a CPU, the fused kernel's backward pass in bfloat16 takes several times as long as plain products.
        plainly = not q.is_cuda and q.dtype == torch.bfloat16 and q.shape[2] * k.shape[2] <= _SHORT
        outputs.append((_by_products if plainly else _fused)(q, k, v, scale, window))
    return torch.cat(outputs, dim=2)


def _fused(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
    new, seen = query.shape[2], key.shape[2]
    mask: Tensor | None = None
    if (window and seen > window) or (new < seen and not query.is_cuda):
        mask = _visible(new, seen, window, query.device)
    elif new < seen:
        mask = causal_lower_right(new, seen)  # No tensor: flash attention has it built in.
    return scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True)


def _by_products(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
    (_, heads, new, size), (_, key_heads, seen, _) = query.shape, key.shape
    stacked = query.reshape(key_heads, -1, size)  # The heads that share keys, as rows of one query.
    bias = _bias(new, seen, window, heads // key_heads)
    scores = torch.baddbmm(bias, stacked, key.squeeze(0).mT, alpha=scale or size**-0.5)
    return torch.bmm(scores.softmax(-1), value.squeeze(0)).view(1, heads, new, -1)


@lru_cache(64)
def _bias(new: int, seen: int, window: int | None, copies: int) -> Tensor:
    hidden = ~_visible(new, seen, window, torch.device("cpu"))
    return torch.zeros(copies, new, seen, dtype=torch.bfloat16).masked_fill_(hidden, -torch.inf).flatten(0, 1)


def _visible(new: int, seen: int, window: int | None, device: torch.device) -> Tensor:
    """For the last `new` of `seen` tokens."""
    causal = torch.ones(new, seen, dtype=torch.bool, device=device).tril_(seen - new)
    return causal.triu_(seen - new + 1 - window) if window else causal


def to_whole_sequence(heads: Tensor, group: ProcessGroup) -> Tensor:
    """Ulysses (Jacobs et al., 2023): a rank trades all heads of its tokens for some heads of all tokens."""
    if (copies := group.size() // math.gcd(heads.shape[1], group.size())) > 1:
        heads = heads.repeat_interleave(copies, dim=1)  # Too few key heads to go round.
    return _trade(heads, group, split=1, join=2)


def to_own_tokens(heads: Tensor, group: ProcessGroup) -> Tensor:
    return _trade(heads, group, split=2, join=1)


def _trade(tensor: Tensor, group: ProcessGroup, split: int, join: int) -> Tensor:
    return torch.cat(_all_to_all(torch.stack(tensor.chunk(group.size(), split)), group).unbind(), join)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, parts: Tensor, group: ProcessGroup) -> Tensor:
        context.group = group
        received = torch.empty_like(parts, memory_format=torch.contiguous_format)
        dist.all_to_all_single(received, parts.contiguous(), group=group)
        return received

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_to_all(gradient, context.group), None


_all_to_all: Callable[[Tensor, ProcessGroup], Tensor] = _AllToAll.apply
