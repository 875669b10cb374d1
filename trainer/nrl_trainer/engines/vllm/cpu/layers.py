"""Layers for which vLLM's own PyTorch versions are slow. In decoding, each operation costs more than its arithmetic."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nrl_trainer import cpu_linear

_FEW_ROWS = 128


def override_forward(layer_class: Any, fast_forward: Callable[..., Any]) -> None:
    """Has a class of layers use `fast_forward` on a CPU. A subclass that computes something else keeps its own."""

    def forward(layer: Any, *arguments: Any, **options: Any) -> Any:
        native_forward = type(layer).forward_native
        if native_forward is layer_class.forward_native:
            return fast_forward(layer, *arguments, **options)
        return native_forward(layer, *arguments, **options)

    layer_class.forward_cpu = forward


def linear(_layer: object, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer. oneDNN rearranges the right side of each product in bfloat16, so the smaller one goes there."""
    if x.dtype != torch.bfloat16 or x.dim() != 2 or not 1 < len(x) <= _FEW_ROWS:
        return cpu_linear.linear(x, weight.data, bias)
    product = torch.mm(weight.data, x.T).T[None].contiguous()[0]  # With two dimensions, the copy is not vectorized.
    return product if bias is None else product.add_(bias)


def add_adapter(
    _wrapper: object,
    output: Tensor,
    x: Tensor,
    lora_as: Sequence[Tensor],
    lora_bs: Sequence[Tensor],
    scale: float,
    widths: Sequence[int],
) -> Tensor:
    """Adds the adapter in the first slot, which all tokens have. vLLM's version would copy it for each token."""
    for columns, lora_a, lora_b in zip(output.split(list(widths), dim=-1), lora_as, lora_bs, strict=True):
        columns.addmm_(functional.linear(x, lora_a[0, 0]), lora_b[0, 0].T, alpha=scale)
    return output


def norm(layer: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    """An RMS norm. With a `residual`, it first adds that, and returns the sum too."""
    if layer.variance_size_override or not layer.has_weight or layer.weight.dtype != x.dtype:
        return layer.forward_native(x, residual)
    total = x if residual is None else x + residual
    normed = torch.rms_norm(total, total.shape[-1:], layer.weight.data, layer.variance_epsilon)
    return normed if residual is None else (normed, total)


def rotate(layer: Any, positions: Tensor, query: Tensor, key: Tensor | None = None) -> Any:
    """Applies rotary embeddings to the queries and the keys together."""
    size = layer.head_size
    table = layer.cos_sin_cache
    if key is None or not layer.is_neox_style or layer.rotary_dim != size or table.dtype != query.dtype:
        return layer.forward_native(positions, query, key)
    count = positions.numel()
    cos, sin = table.index_select(0, positions.flatten()).view(count, 1, 2, -1).unbind(2)
    heads = torch.cat([query.reshape(count, -1), key.reshape(count, -1)], dim=1)
    first, second = heads.view(count, -1, 2, size // 2).unbind(2)
    unrotated_first = first.clone()
    first.mul_(cos).addcmul_(second, sin, value=-1)
    second.mul_(cos).addcmul_(unrotated_first, sin)
    width = query.numel() // count
    return heads[:, :width].view(query.shape), heads[:, width:].view(key.shape)
