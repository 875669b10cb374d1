"""Stand-ins for the fused attention kernels, with the limits that the real ones have.

Within, a tensor is (tokens, heads, head size), with all sequences packed. The backward pass uses the output and the
log-sum-exp that it is given, as the real kernels do, so attention can be computed in parts and merged.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch

from tests.simulated_gpu import counters
from tests.simulated_gpu.kernels import kernel, require

aten = torch.ops.aten


@dataclass
class Attention:
    """Which keys each query sees. `left` and `right` count keys on each side of the diagonal; None is all of them."""

    query_spans: list[slice]
    key_spans: list[slice]
    scale: float | None = None
    left: int | None = None
    right: int | None = None
    bottom_right: bool = True
    bias: torch.Tensor | None = None  # (sequences, heads, queries, keys)

    def forward(self, query, key, value):
        """The output, and the log-sum-exp as (heads, tokens). Rows that are in no sequence hold NaN."""
        output = query.new_full((*query.shape[:2], value.shape[2]), torch.nan)
        logsumexp = torch.full((query.shape[1], query.shape[0]), torch.nan)
        for index, (rows, columns) in enumerate(zip(self.query_spans, self.key_spans, strict=True)):
            q, k, v = _by_head(query.shape[1], query[rows], key[columns], value[columns])
            scores = self._scores(index, q, k)
            logsumexp[:, rows] = scores.logsumexp(-1)
            output[rows] = (_weights(scores, logsumexp[:, rows]) @ v).transpose(0, 1)
        return output, logsumexp

    def backward(self, grad, query, key, value, output, logsumexp):
        """The gradients of the query, the key and the value."""
        query_grad, key_grad, value_grad = (torch.full_like(tensor, torch.nan) for tensor in (query, key, value))
        for index, (rows, columns) in enumerate(zip(self.query_spans, self.key_spans, strict=True)):
            q, k, v, o, g = _by_head(
                query.shape[1], query[rows], key[columns], value[columns], output[rows], grad[rows]
            )
            weights = _weights(self._scores(index, q, k), logsumexp[:, rows])
            scores_grad = weights * (g @ v.mT - (g * o).sum(-1, keepdim=True)) * self._scale(q)
            query_grad[rows] = (scores_grad @ k).transpose(0, 1)
            key_grad[columns] = _sum_groups(scores_grad.mT @ q, key.shape[1])
            value_grad[columns] = _sum_groups(weights.mT @ g, key.shape[1])
        return query_grad, key_grad, value_grad

    def _scale(self, query):
        return query.shape[-1] ** -0.5 if self.scale is None else self.scale

    def _scores(self, index, query, key):
        scores = query @ key.mT * self._scale(query)
        if self.bias is not None:
            scores += self.bias.expand(len(self.query_spans), -1, -1, -1)[index]
        queries, keys = scores.shape[1:]
        diagonal = keys - queries if self.bottom_right else 0
        seen = torch.ones(queries, keys, dtype=torch.bool)
        if self.right is not None:
            seen = seen.tril(diagonal + self.right)
        if self.left is not None:
            seen = seen.triu(diagonal - self.left)
        return scores.masked_fill_(~seen, -torch.inf)


def _by_head(heads, *tensors):
    """Returns the tensor as (heads, tokens, head size) in float32, with grouped keys repeated."""
    return [tensor.float().transpose(0, 1).repeat_interleave(heads // tensor.shape[1], 0) for tensor in tensors]


def _sum_groups(grad, key_heads):
    return grad.unflatten(0, (key_heads, -1)).sum(1).transpose(0, 1)


def _weights(scores, logsumexp):
    """The attention weights. A query that sees no key has none."""
    return (scores - logsumexp[..., None]).exp().masked_fill_(scores == -torch.inf, 0)


def spans(tensor, cumulative_lengths=None, longest=None):
    """The slice of each sequence among the packed tokens. Without lengths, the tensor is a batch."""
    if cumulative_lengths is None:
        batch, length = tensor.shape[:2]
        return [slice(index * length, (index + 1) * length) for index in range(batch)]
    require(cumulative_lengths.dtype == torch.int32, "cu_seqlens must have dtype int32")
    require(cumulative_lengths.is_contiguous(), "cu_seqlens must be contiguous")
    slices = [slice(start, end) for start, end in pairwise(cumulative_lengths.tolist())]
    # The real kernels check neither of these, and give wrong numbers.
    require(all(0 <= span.stop - span.start <= longest for span in slices), "a sequence is longer than max_seqlen")
    require(slices[-1].stop <= len(_packed(tensor)), "cu_seqlens goes past the end of the tensor")
    return slices


def _packed(tensor):
    return tensor.flatten(0, -3)


def _shaped_like(grads, *tensors):
    return tuple(
        torch.empty_like(tensor).copy_(grad.reshape(tensor.shape)) for grad, tensor in zip(grads, tensors, strict=True)
    )


def _require_common(query, key, value, dropout):
    require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    require(all(tensor.stride(-1) == 1 for tensor in (query, key, value)), "the last dimension must be contiguous")
    require(not dropout, "the simulated GPU has no dropout in attention")


def _rng_state():
    return torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)


# FlashAttention-2


def _flash(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, options):
    _require_common(query, key, value, dropout)
    require(query.dtype in (torch.float16, torch.bfloat16), "FlashAttention only support fp16 and bf16 data type")
    require(query.dim() == (4 if cu_q is None else 3), "query must be (batch, tokens, heads, size), or packed")
    require(query.shape[-1] % 8 == 0 and query.shape[-1] <= 256, "head_size must be a multiple of 8, at most 256")
    require(key.shape == value.shape, "key and value must have the same shape")
    require(query.shape[-2] % key.shape[-2] == 0, "Number of heads in key/value must divide number of heads in query")
    for name in ("seqused_k", "alibi_slopes", "block_table"):
        require(options.get(name) is None, f"the simulated GPU's flash attention has no {name}")
    windows = options.get("window_size_left"), options.get("window_size_right")
    left, right = (None if size is None or size < 0 else size for size in windows)
    query_spans = spans(query, cu_q, max_q)
    key_spans = spans(key, cu_k, max_k)
    return Attention(query_spans, key_spans, options.get("scale"), left, 0 if causal else right)


@kernel("_flash_attention_forward")
def flash_forward(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, debug, **options):
    counters.count("attention", "flash")
    attention = _flash(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, options)
    output, logsumexp = attention.forward(*map(_packed, (query, key, value)))
    if cu_q is None:
        logsumexp = logsumexp.unflatten(1, query.shape[:2]).transpose(0, 1).contiguous()
    output = torch.empty_like(query).copy_(output.view(query.shape))  # The real one has the query's strides.
    return output, logsumexp, *_rng_state(), query.new_empty(0)


@kernel("_flash_attention_backward")
def flash_backward(
    grad, query, key, value, output, logsumexp, cu_q, cu_k, max_q, max_k, dropout, causal, *_, **options
):
    attention = _flash(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, options)
    if cu_q is None:
        logsumexp = logsumexp.transpose(0, 1).flatten(1)
    grads = attention.backward(*map(_packed, (grad, query, key, value, output)), logsumexp)
    return _shaped_like(grads, query, key, value)


# The memory-efficient kernel

_CAUSAL_FROM_BOTTOM_RIGHT = 2


def _efficient(query, key, value, bias, cu_q, cu_k, max_q, max_k, dropout, mask_type, options):
    _require_common(query, key, value, dropout)
    require(query.dim() == key.dim() == value.dim() == 4, "query, key and value must have 4 dimensions")
    require(query.shape[2] == key.shape[2] == value.shape[2], "the memory-efficient kernel takes no grouped keys")
    require(query.shape[3] * query.element_size() % 16 == 0, "cutlassF: no kernel found to launch!")
    require(cu_q is None or len(query) == 1, "cu_seqlen only supports batch_size=1")
    require(options.get("seqlen_k") is None, "the simulated GPU's memory-efficient attention has no seqlen_k")
    window = options.get("window_size")  # It counts the query's own key.
    # With packed sequences the forward kernel ignores the keys' longest length.
    query_spans = spans(query, cu_q, max_q)
    key_spans = spans(key, cu_k, max_k or key.shape[1])
    left = window - 1 if window else None
    right = 0 if mask_type else None
    bottom_right = mask_type == _CAUSAL_FROM_BOTTOM_RIGHT
    return Attention(query_spans, key_spans, options.get("scale"), left, right, bottom_right, bias)


def _by_sequence(logsumexp, query_spans, width):
    padded = torch.full((len(query_spans), len(logsumexp), width), torch.inf)
    for row, span in zip(padded, query_spans, strict=True):
        row[:, : span.stop - span.start] = logsumexp[:, span]
    return padded


def _by_token(logsumexp, query_spans):
    return torch.cat([row[:, : span.stop - span.start] for row, span in zip(logsumexp, query_spans, strict=True)], 1)


@kernel("_efficient_attention_forward")
def efficient_forward(query, key, value, bias, cu_q, cu_k, max_q, max_k, dropout, mask, keep_lse=False, **options):
    counters.count("attention", "efficient")
    attention = _efficient(query, key, value, bias, cu_q, cu_k, max_q, max_k, dropout, mask, options)
    output, logsumexp = attention.forward(*map(_packed, (query, key, value)))
    if cu_q is None:
        max_q = query.shape[1]
        max_k = key.shape[1]
    logsumexp = _by_sequence(logsumexp, attention.query_spans, -(-max_q // 32) * 32)
    seed = torch.zeros((), dtype=torch.int64)
    offset = torch.zeros((), dtype=torch.int64)
    output = output.unflatten(0, query.shape[:2])
    return output, logsumexp if keep_lse else logsumexp[..., :0], seed, offset, max_q, max_k or key.shape[1]


@kernel("_efficient_attention_backward")
def efficient_backward(grad, query, key, value, bias, output, cu_q, cu_k, max_q, max_k, logsumexp, *rest, **options):
    dropout, _seed, _offset, mask, bias_requires_grad = rest
    require(logsumexp.shape[2], "the forward pass did not compute the log-sum-exp")
    require(not options.get("window_size"), "the real kernel aligns a window with the first key in this pass")
    require(not bias_requires_grad, "the simulated GPU gives no gradient for an attention bias")
    attention = _efficient(query, key, value, bias, cu_q, cu_k, max_q, max_k, dropout, mask, options)
    logsumexp = _by_token(logsumexp, attention.query_spans)
    grads = attention.backward(*map(_packed, (grad, query, key, value, output)), logsumexp)
    return *_shaped_like(grads, query, key, value), None


# cuDNN, whose tensors are (batch, heads, tokens, head size)


def _cudnn(query, key, value, bias, dropout, causal, scale):
    _require_common(query, key, value, dropout)
    query_spans = spans(query.transpose(1, 2))
    key_spans = spans(key.transpose(1, 2))
    return Attention(query_spans, key_spans, scale, right=0 if causal else None, bottom_right=False, bias=bias)


def _packed_from_heads(*tensors):
    return [_packed(tensor.transpose(1, 2)) for tensor in tensors]


def _heads_first(packed, batch):
    return packed.unflatten(0, (batch, -1)).transpose(1, 2)


@kernel("_scaled_dot_product_cudnn_attention")
def cudnn_forward(query, key, value, bias, keep_lse, dropout=0.0, causal=False, debug=False, *, scale=None):
    counters.count("attention", "cudnn")
    attention = _cudnn(query, key, value, bias, dropout, causal, scale)
    output, logsumexp = attention.forward(*_packed_from_heads(query, key, value))
    logsumexp = _by_sequence(logsumexp, attention.query_spans, query.shape[2])[..., None]
    return _heads_first(output, len(query)), logsumexp, None, None, query.shape[2], key.shape[2], *_rng_state(), None


@kernel("_scaled_dot_product_cudnn_attention_backward")
def cudnn_backward(grad, query, key, value, output, logsumexp, seed, offset, bias, *rest, scale=None):
    *_lengths, dropout, causal = rest
    attention = _cudnn(query, key, value, bias, dropout, causal, scale)
    logsumexp = _by_token(logsumexp[..., 0], attention.query_spans)
    grads = attention.backward(*_packed_from_heads(grad, query, key, value, output), logsumexp)
    return tuple(_heads_first(packed, len(query)) for packed in grads)


@kernel("_safe_softmax")
def math_softmax(scores, dim, dtype=None):
    """torch's math attention is made of ordinary operators, and is the only user of this one."""
    counters.count("attention", "math")
    return aten._safe_softmax(scores, dim, dtype)
