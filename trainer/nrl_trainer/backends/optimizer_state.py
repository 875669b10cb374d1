"""The state of Adam, be it PyTorch's or Transformer Engine's, and sharded by FSDP2 or by Megatron."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from nrl_trainer.backends.protocol import TensorKind

MOMENTS: tuple[TensorKind, ...] = ("exp_avg", "exp_avg_sq")


def local(tensor: Tensor) -> Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def parameters(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [parameter for each in optimizers for group in each.param_groups for parameter in group["params"]]


def moments(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [local(state[name]) for each in optimizers for state in each.state.values() for name in MOMENTS]


def part_of(optimizer: Optimizer, parameter: Tensor, part: TensorKind) -> Tensor | None:
    """This rank's shard. A buffer is all weight."""
    if part in MOMENTS:
        found = optimizer.state.get(parameter, {}).get(part)
    else:
        found = parameter if part == "weight" else parameter.grad
    return None if found is None else local(found)


def allocate(optimizer: Optimizer) -> None:
    """Adam makes its state in its first step. With no gradient and no decay, that step moves nothing."""
    if not optimizer.state:
        for parameter in parameters([optimizer]):
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
        optimizer.zero_grad()
        set_steps(optimizer, 0)


def set_steps(optimizer: Optimizer, steps: int) -> None:
    """PyTorch counts for each parameter, and Transformer Engine for each group."""
    for state in optimizer.state.values():
        if "step" in state:
            state["step"].fill_(steps)
    for group in optimizer.param_groups:
        if "step" in group:
            group["step"] = steps


def reset(optimizer: Optimizer) -> None:
    for moment in moments([optimizer]):
        moment.zero_()
    set_steps(optimizer, 0)


def set_rate(optimizers: Iterable[Optimizer], learning_rate: float) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = learning_rate


def clip(optimizers: Iterable[Optimizer], norm: float, limit: float) -> None:
    if norm > limit and (found := [local(each.grad) for each in parameters(optimizers) if each.grad is not None]):
        torch._foreach_mul_(found, limit / (norm + 1e-6))
