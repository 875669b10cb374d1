"""Context parallelism as in Ulysses (Jacobs et al., 2023). Tensors are [1, head, token, dimension]."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


def gather_tokens(heads: Tensor, cp_group: ProcessGroup) -> Tensor:
    """Exchanges all heads of this rank's tokens for some heads of all tokens."""
    copies = cp_group.size() // math.gcd(heads.shape[1], cp_group.size())
    if copies > 1:
        heads = heads.repeat_interleave(copies, dim=1)  # Too few key heads to go round.
    return _exchange(heads, cp_group, split_axis=1, join_axis=2)


def gather_heads(heads: Tensor, cp_group: ProcessGroup) -> Tensor:
    """Undoes `gather_tokens`."""
    return _exchange(heads, cp_group, split_axis=2, join_axis=1)


def _exchange(tensor: Tensor, cp_group: ProcessGroup, split_axis: int, join_axis: int) -> Tensor:
    sent = torch.stack(tensor.chunk(cp_group.size(), split_axis))
    received = _all_to_all(sent, cp_group)
    return torch.cat(received.unbind(), join_axis)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor, cp_group: ProcessGroup) -> Tensor:
        ctx.cp_group = cp_group
        received = torch.empty_like(parts, memory_format=torch.contiguous_format)
        dist.all_to_all_single(received, parts.contiguous(), group=cp_group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_to_all(gradient, ctx.cp_group), None


_all_to_all: Callable[[Tensor, ProcessGroup], Tensor] = _AllToAll.apply
