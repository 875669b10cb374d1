"""Causal attention that stays within each sample of a micro-batch. Tensors are [1, head, token, dimension].

There is no mask of the whole micro-batch, so the cost grows with the square of a sample's length only. FlashAttention
takes all samples in one variable-length call. Where it cannot run, as on a CPU or in float32, they go one after the
other: the memory-efficient kernel has such a call too, but its backward pass gets a sliding window wrong.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.fx.experimental.sym_node import DynamicInt
from torch.nn.functional import pad, scaled_dot_product_attention

from nrl_trainer.backends.blockwise_attention import ScoreOptions, blockwise_attention, causal_mask
from nrl_trainer.devices import upload

_MAX_UNFUSED_SCORES = 2**18  # Queries × keys.
_HEAD_SIZE_MULTIPLE = 8  # FlashAttention requires it.
_FLASH_MAX_HEAD_SIZE = 256


@dataclass(frozen=True)
class AttentionSegments:
    """How a micro-batch divides into segments, worked out once for all layers.

    A segment may continue a shared prefix. Its keys are then the prefix's followed by its own, so it has more keys than
    queries, and the causal mask is aligned with the last of each.
    """

    lengths: list[int]
    prefixes: list[int | None]  # For each segment, the index of the shared prefix that it continues.
    query_offsets: Tensor  # [segment + 1], FlashAttention's `cu_seqlens_q`.
    key_offsets: Tensor  # [segment + 1], its `cu_seqlens_k`.
    key_rows: Tensor | None  # For each key, the token that it comes from. None where nothing is shared.
    max_queries: int
    max_keys: int

    @classmethod
    def of(cls, lengths: list[int], prefixes: list[int | None] | None, device: torch.device) -> "AttentionSegments":
        """Builds the indices on `device`.

        With `prefixes`, even if all are None, keys are gathered. So a compiled layer meets only one case.
        """
        rows = torch.arange(sum(lengths)).split(lengths)
        prefix_indices: list[int | None] = prefixes or [None] * len(lengths)
        key_rows = [
            segment_rows if prefix is None else torch.cat([rows[prefix], segment_rows])
            for segment_rows, prefix in zip(rows, prefix_indices, strict=True)
        ]
        key_lengths = [len(keys) for keys in key_rows]
        return cls(
            lengths=lengths,
            prefixes=prefix_indices,
            query_offsets=_offsets(lengths, device),
            key_offsets=_offsets(key_lengths, device),
            key_rows=_upload_dynamic(torch.cat(key_rows), device) if prefixes else None,
            max_queries=DynamicInt(max(lengths)),
            max_keys=DynamicInt(max(key_lengths)),
        )


def _offsets(lengths: Sequence[int], device: torch.device) -> Tensor:
    return _upload_dynamic(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), device)


def _upload_dynamic(vector: Tensor, device: torch.device) -> Tensor:
    """Uploads a vector, and keeps a compiled layer from taking its length for a constant, as a `DynamicInt` does."""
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
    score_options: ScoreOptions | None = None,
) -> Tensor:
    """Returns the attention's output, with the query's heads. The keys and values may have fewer.

    A shared prefix gets the gradients of all segments that continue it. `window` counts a token itself too.
    """
    head_size = max(query.shape[-1], value.shape[-1])
    fits_flash = query.is_cuda and query.dtype == torch.bfloat16 and head_size <= _FLASH_MAX_HEAD_SIZE
    if fits_flash and score_options is None:
        query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        return _flash_attention(query, key, value, segments, scale, window).transpose(0, 1)[None]
    output: Tensor = _attend_per_segment(query, key, value, segments, scale, window, score_options)
    return output


def _flash_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: AttentionSegments, scale: float | None, window: int | None
) -> Tensor:
    """Runs FlashAttention on all segments at once. Tensors are [token, head, dimension] here."""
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
def _attend_per_segment(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: AttentionSegments,
    scale: float | None,
    window: int | None,
    score_options: ScoreOptions | None,
) -> Tensor:
    queries, keys, values = (tensor.split(segments.lengths, dim=2) for tensor in (query, key, value))
    outputs = []
    for index, prefix in enumerate(segments.prefixes):
        segment_query = queries[index]
        segment_key = keys[index]
        segment_value = values[index]
        if prefix is not None:
            segment_key = torch.cat([keys[prefix], segment_key], dim=2)
            segment_value = torch.cat([values[prefix], segment_value], dim=2)
        kernel = _segment_kernel(segment_query, segment_key, score_options)
        outputs.append(kernel(segment_query, segment_key, segment_value, scale, window))
    return torch.cat(outputs, dim=2)


def _segment_kernel(query: Tensor, key: Tensor, score_options: ScoreOptions | None) -> Callable[..., Tensor]:
    if score_options:
        return partial(blockwise_attention, options=score_options)
    # On a CPU, the fused kernel's backward pass in bfloat16 takes several times as long as plain products.
    is_short = query.shape[2] * key.shape[2] <= _MAX_UNFUSED_SCORES
    return _unfused_attention if query.is_cpu and query.dtype == torch.bfloat16 and is_short else _sdpa_attention


def _sdpa_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
    num_queries = query.shape[2]
    num_keys = key.shape[2]
    needs_mask = num_queries < num_keys or (window and num_keys > window)
    mask = causal_mask(num_queries, num_keys, window, query.device) if needs_mask else None
    if query.is_cuda:  # With grouped keys it would take the math kernel, which keeps heads × length² numbers.
        key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], dim=1) for tensor in (key, value))
    return scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True)


def _unfused_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
    _, heads, num_queries, head_size = query.shape
    _, key_heads, num_keys, _ = key.shape
    stacked = query.reshape(key_heads, -1, head_size)  # The heads that share keys, as rows of one query.
    bias = _causal_bias(num_queries, num_keys, window, heads // key_heads)
    scores = torch.baddbmm(bias, stacked, key.squeeze(0).mT, alpha=scale or head_size**-0.5)
    return torch.bmm(scores.softmax(-1), value.squeeze(0)).view(1, heads, num_queries, -1)


@lru_cache(64)
def _causal_bias(num_queries: int, num_keys: int, window: int | None, copies: int) -> Tensor:
    masked = ~causal_mask(num_queries, num_keys, window, torch.device("cpu"))
    zeros = torch.zeros(copies, num_queries, num_keys, dtype=torch.bfloat16)
    return zeros.masked_fill_(masked, -torch.inf).flatten(0, 1)
