"""PyTorch's variable-length FlashAttention, also with sinks. Tensors are [token, head, dimension].

It calls the operators beneath `varlen_attn`, which takes no grouped keys in PyTorch 2.11.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from nrl_trainer.backends.attention_segments import AttentionSegments

MAX_HEAD_SIZE = 256
_HEAD_SIZE_MULTIPLE = 8


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: AttentionSegments,
    scale: float | None,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    """Runs on all segments at once. `sinks` is [head], the score of an extra key whose value is zero."""
    if segments.key_rows is not None:
        # By way of float32, in which the gradients of a prefix's copies are then added up.
        key = key.float().index_select(0, segments.key_rows).to(query.dtype)
        value = value.float().index_select(0, segments.key_rows).to(query.dtype)
    head_size = max(query.shape[-1], value.shape[-1])
    head_size += -head_size % _HEAD_SIZE_MULTIPLE
    padded = [_padded(heads, head_size) for heads in (query, key, value)]
    layout = (segments.query_offsets, segments.key_offsets, segments.max_queries, segments.max_keys)
    scale = scale or query.shape[-1] ** -0.5
    output: Tensor
    if sinks is None:
        options = _options(scale, window)
        output = torch.ops.aten._flash_attention_forward(*padded, *layout, return_debug_mask=False, **options)[0]
    else:
        output = _WithSinks.apply(*padded, sinks, *layout, scale, window)  # type: ignore[no-untyped-call]
    return output[..., : value.shape[-1]]


class _WithSinks(torch.autograd.Function):
    """A sink only adds to the softmax's denominator, so it scales each row of the kernel's output.

    The backward kernel takes the attention weights from the log-sum-exp that it is given. With the sink in that and in
    the output, it gives the exact gradients of the queries, keys and values.
    """

    @staticmethod
    def forward(
        context: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor,
        query_offsets: Tensor,
        key_offsets: Tensor,
        max_queries: int,
        max_keys: int,
        scale: float,
        window: int | None,
    ) -> Tensor:
        layout = (query_offsets, key_offsets, max_queries, max_keys)
        context.longest = (max_queries, max_keys)
        context.options = _options(scale, window)
        plain_output, plain_logsumexp, rng_state, unused, _ = torch.ops.aten._flash_attention_forward(
            query, key, value, *layout, return_debug_mask=False, **context.options
        )
        logsumexp = torch.logaddexp(plain_logsumexp, sinks.float()[:, None])  # [head, token]
        share_of_keys = (plain_logsumexp - logsumexp).exp().T[..., None]
        output: Tensor = (plain_output * share_of_keys).to(query.dtype).contiguous()
        context.save_for_backward(
            query, key, value, sinks, output, logsumexp, query_offsets, key_offsets, rng_state, unused
        )
        return output

    @staticmethod
    def backward(context: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, logsumexp, *offsets, rng_state, unused = context.saved_tensors
        tensors = (output_grad.contiguous(), query, key, value, output, logsumexp)
        query_grad, key_grad, value_grad = torch.ops.aten._flash_attention_backward(
            *tensors, *offsets, *context.longest, rng_state=rng_state, unused=unused, **context.options
        )
        share_of_sink = (sinks.float()[:, None] - logsumexp).exp()
        sinks_grad = -(share_of_sink * (output_grad.float() * output).sum(-1).T).sum(-1)
        return query_grad, key_grad, value_grad, sinks_grad.to(sinks.dtype), None, None, None, None, None, None


def _options(scale: float, window: int | None) -> dict[str, Any]:
    return {
        "dropout_p": 0.0,
        "is_causal": True,
        "scale": scale,
        "window_size_left": window - 1 if window else None,
        "window_size_right": 0 if window else None,
    }


def _padded(heads: Tensor, head_size: int) -> Tensor:
    missing = head_size - heads.shape[-1]
    return pad(heads, (0, missing)) if missing else heads
