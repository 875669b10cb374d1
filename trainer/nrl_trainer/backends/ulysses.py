"""Context parallelism by trading heads for tokens. Tensors are [1, head, token, dimension]."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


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
