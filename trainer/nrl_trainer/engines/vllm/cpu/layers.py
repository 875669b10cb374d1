"""Layers for which vLLM's own PyTorch versions are slow. In decoding, each operation costs more than its arithmetic."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_FEW_ROWS = 128


def replace(kind: Any, quick: Callable[..., Any]) -> None:
    """Not for a subclass that computes something else."""

    def forward(layer: Any, *arguments: Any, **options: Any) -> Any:
        own = type(layer).forward_native
        return (quick if own is kind.forward_native else own)(layer, *arguments, **options)

    kind.forward_cpu = forward


def linear(_layer: object, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """oneDNN rearranges the right side of each product in bfloat16, so the smaller one goes there."""
    if x.dtype != torch.bfloat16 or x.dim() != 2 or not 1 < len(x) <= _FEW_ROWS:
        return functional.linear(x, weight.data, bias)
    product = torch.mm(weight.data, x.T).T[None].contiguous()[0]  # With two dimensions, the copy is not vectorized.
    return product if bias is None else product.add_(bias)


def add_adapter(
    _wrapper: object,
    output: Tensor,
    x: Tensor,
    downs: Sequence[Tensor],
    ups: Sequence[Tensor],
    scale: float,
    widths: Sequence[int],
) -> Tensor:
    """vLLM's version copies the adapter for each token. Here all tokens have the one in the first slot."""
    for columns, down, up in zip(output.split(list(widths), dim=-1), downs, ups, strict=True):
        columns.addmm_(functional.linear(x, down[0, 0]), up[0, 0].T, alpha=scale)
    return output


def norm(layer: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    if layer.variance_size_override or not layer.has_weight or layer.weight.dtype != x.dtype:
        return layer.forward_native(x, residual)
    total = x if residual is None else x + residual
    normed = torch.rms_norm(total, total.shape[-1:], layer.weight.data, layer.variance_epsilon)
    return normed if residual is None else (normed, total)


def rotate(layer: Any, positions: Tensor, query: Tensor, key: Tensor | None = None) -> Any:
    size = layer.head_size
    table = layer.cos_sin_cache
    if key is None or not layer.is_neox_style or layer.rotary_dim != size or table.dtype != query.dtype:
        return layer.forward_native(positions, query, key)
    count = positions.numel()
    cos, sin = table.index_select(0, positions.flatten()).view(count, 1, 2, -1).unbind(2)
    heads = torch.cat([query.reshape(count, -1), key.reshape(count, -1)], dim=1)
    first, second = heads.view(count, -1, 2, size // 2).unbind(2)
    before = first.clone()
    first.mul_(cos).addcmul_(second, sin, value=-1)
    second.mul_(cos).addcmul_(before, sin)
    width = query.numel() // count
    return heads[:, :width].view(query.shape), heads[:, width:].view(key.shape)
