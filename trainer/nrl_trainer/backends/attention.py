"""Causal attention that stays within each sample of a micro-batch. Tensors are [1, head, token, dimension].

There is no mask of the whole micro-batch, so the cost grows with the square of a sample's length only. FlashAttention
takes all samples in one variable-length call. Where it cannot run, as on a CPU or in float32, they go one after the
other: the memory-efficient kernel has such a call too, but its backward pass gets a sliding window wrong.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import torch
from torch import Tensor
from torch.fx.experimental.sym_node import DynamicInt
from torch.nn.functional import pad, scaled_dot_product_attention

from nrl_trainer.devices import upload

_SHORT = 2**18  # Queries × keys.
_HEAD_SIZE_MULTIPLE = 8  # FlashAttention requires it.
_FLASH_MAX_HEAD_SIZE = 256


@dataclass(frozen=True)
class AttentionSegments:
    """How a micro-batch divides into segments, worked out once for all layers.

    A segment may continue a shared prefix. Its keys are then the prefix's followed by its own, so it has more keys than
    queries, and the causal mask is aligned with the last of each.
    """

    lengths: list[int]
    prefixes: list[int | None]  # For each segment, the one that it continues.
    query_offsets: Tensor
    key_offsets: Tensor
    key_rows: Tensor | None  # For each key, the token that it comes from. None where nothing is shared.
    max_queries: int
    max_keys: int

    @classmethod
    def of(cls, lengths: list[int], prefixes: list[int | None] | None, device: torch.device) -> "AttentionSegments":
        """With `prefixes`, even if all are None, keys are gathered. So a compiled layer meets only one case."""
        rows = torch.arange(sum(lengths)).split(lengths)
        continued: list[int | None] = prefixes or [None] * len(lengths)
        seen = [
            own if prefix is None else torch.cat([rows[prefix], own])
            for own, prefix in zip(rows, continued, strict=True)
        ]
        key_lengths = [len(keys) for keys in seen]
        return cls(
            lengths=lengths,
            prefixes=continued,
            query_offsets=_offsets(lengths, device),
            key_offsets=_offsets(key_lengths, device),
            key_rows=_of_any_length(torch.cat(seen), device) if prefixes else None,
            max_queries=DynamicInt(max(lengths)),
            max_keys=DynamicInt(max(key_lengths)),
        )


def _offsets(lengths: Sequence[int], device: torch.device) -> Tensor:
    return _of_any_length(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), device)


def _of_any_length(vector: Tensor, device: torch.device) -> Tensor:
    """Uploads it. A compiled layer will not take its length for a constant, nor a `DynamicInt`."""
    vector = upload(vector, device)
    torch._dynamo.maybe_mark_dynamic(vector, 0)
    return vector


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: AttentionSegments,
    scale: float | None = None,
    window: int | None = None,
) -> Tensor:
    """A shared prefix gets the gradients of all segments that continue it. `window` counts a token itself too."""
    head_size = max(query.shape[-1], value.shape[-1])
    if query.is_cuda and query.dtype == torch.bfloat16 and head_size <= _FLASH_MAX_HEAD_SIZE:
        query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
        return _in_one_call(query, key, value, segments, scale, window).transpose(0, 1)[None]
    output: Tensor = _one_by_one(query, key, value, segments, scale, window)
    return output


def _in_one_call(
    query: Tensor, key: Tensor, value: Tensor, segments: AttentionSegments, scale: float | None, window: int | None
) -> Tensor:
    """Tensors are [token, head, dimension] here."""
    if segments.key_rows is not None:
        # By way of float32, in which the gradients of a prefix's copies are then added up.
        key = key.float().index_select(0, segments.key_rows).to(query.dtype)
        value = value.float().index_select(0, segments.key_rows).to(query.dtype)
    head_size = max(query.shape[-1], value.shape[-1])
    head_size += -head_size % _HEAD_SIZE_MULTIPLE
    # The operator beneath `varlen_attn`, which takes no grouped keys in PyTorch 2.11.
    output: Tensor = torch.ops.aten._flash_attention_forward(
        _padded(query, head_size),
        _padded(key, head_size),
        _padded(value, head_size),
        segments.query_offsets,
        segments.key_offsets,
        segments.max_queries,
        segments.max_keys,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale or query.shape[-1] ** -0.5,
        window_size_left=window - 1 if window else None,
        window_size_right=0 if window else None,
    )[0]
    return output[..., : value.shape[-1]]


def _padded(heads: Tensor, head_size: int) -> Tensor:
    missing = head_size - heads.shape[-1]
    return pad(heads, (0, missing)) if missing else heads


@torch.compiler.disable  # type: ignore[untyped-decorator]  # It would be compiled anew for each list of lengths.
def _one_by_one(
    query: Tensor, key: Tensor, value: Tensor, segments: AttentionSegments, scale: float | None, window: int | None
) -> Tensor:
    queries, keys, values = (part.split(segments.lengths, dim=2) for part in (query, key, value))
    outputs = []
    for q, k, v, prefix in zip(queries, keys, values, segments.prefixes, strict=True):
        if prefix is not None:
            k = torch.cat([keys[prefix], k], dim=2)
            v = torch.cat([values[prefix], v], dim=2)
        # On a CPU, the fused kernel's backward pass in bfloat16 takes several times as long as plain products.
        plainly = q.is_cpu and q.dtype == torch.bfloat16 and q.shape[2] * k.shape[2] <= _SHORT
        outputs.append((_by_products if plainly else _fused)(q, k, v, scale, window))
    return torch.cat(outputs, dim=2)


def _fused(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
    new = query.shape[2]
    seen = key.shape[2]
    mask = _visible(new, seen, window, query.device) if new < seen or (window and seen > window) else None
    if query.is_cuda:  # With grouped keys it would take the math kernel, which keeps heads × length² numbers.
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
    return scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True)


def _by_products(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
    (_, heads, new, size) = query.shape
    (_, key_heads, seen, _) = key.shape
    stacked = query.reshape(key_heads, -1, size)  # The heads that share keys, as rows of one query.
    bias = _bias(new, seen, window, heads // key_heads)
    scores = torch.baddbmm(bias, stacked, key.squeeze(0).mT, alpha=scale or size**-0.5)
    return torch.bmm(scores.softmax(-1), value.squeeze(0)).view(1, heads, new, -1)


@lru_cache(64)
def _bias(new: int, seen: int, window: int | None, copies: int) -> Tensor:
    hidden = ~_visible(new, seen, window, torch.device("cpu"))
    zeros = torch.zeros(copies, new, seen, dtype=torch.bfloat16)
    return zeros.masked_fill_(hidden, -torch.inf).flatten(0, 1)


def _visible(new: int, seen: int, window: int | None, device: torch.device) -> Tensor:
    """For the last `new` of `seen` tokens."""
    causal = torch.ones(new, seen, dtype=torch.bool, device=device).tril_(seen - new)
    return causal.triu_(seen - new + 1 - window) if window else causal
