"""Causal attention that stays within each sample of a micro-batch. Tensors are [1, head, token, dimension].

There is no mask of the whole micro-batch, so the cost grows with the square of a sample's length only. FlashAttention
takes all samples in one variable-length call. Where it cannot run, as on a CPU or in float32, they go one after the
other: the memory-efficient kernel has such a call too, but its backward pass gets a sliding window wrong.
"""

from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from nrl_trainer.backends.attention_segments import AttentionSegments
from nrl_trainer.backends.blockwise_attention import ScoreOptions, blockwise_attention, causal_mask
from nrl_trainer.backends.flash_attention import MAX_HEAD_SIZE, flash_attention
from nrl_trainer.backends.image_attention import with_whole_images

_MAX_UNFUSED_SCORES = 2**18  # Queries × keys.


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
    fits_flash = query.is_cuda and query.dtype == torch.bfloat16 and head_size <= MAX_HEAD_SIZE
    output: Tensor
    if fits_flash and not (score_options and score_options.soft_cap):
        query_rows, key_rows, value_rows = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        sinks = score_options.sinks if score_options else None
        output = flash_attention(query_rows, key_rows, value_rows, segments, scale, window, sinks).transpose(0, 1)[None]
    else:
        output = _attend_per_segment(query, key, value, segments, scale, window, score_options)
    if segments.images is not None:
        if score_options:
            raise TypeError("it has a soft cap or sinks, and images whose tokens see each other")
        output = with_whole_images(output, query, key, value, segments.images, scale, window)
    return output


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
