"""Reads and changes the state of Adam, be it PyTorch's or Transformer Engine's, and sharded by FSDP2 or by Megatron."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from nrl_api.spec.training import Training
from nrl_trainer.backends.protocol import TensorKind

MOMENTS: tuple[TensorKind, ...] = ("exp_avg", "exp_avg_sq")


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that may be a `DTensor`."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def parameters(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]]


def moments(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [local(state[name]) for optimizer in optimizers for state in optimizer.state.values() for name in MOMENTS]


def local_tensor(optimizer: Optimizer, parameter: Tensor, kind: TensorKind) -> Tensor | None:
    """This rank's part of a parameter, or of its gradient or a moment. None if there is none, as for a buffer."""
    if kind in MOMENTS:
        tensor = optimizer.state.get(parameter, {}).get(kind)
    else:
        tensor = parameter if kind == "weight" else parameter.grad
    return None if tensor is None else local(tensor)


def allocate(optimizer: Optimizer) -> None:
    """Has Adam make its state, which it does in its first step. With no gradient and no `lr`, that moves nothing."""
    if not optimizer.state:
        set_lr([optimizer], 0.0)
        for parameter in parameters([optimizer]):
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
        optimizer.zero_grad()
        set_steps(optimizer, 0)


def set_steps(optimizer: Optimizer, steps: int) -> None:
    """Sets Adam's count of steps. PyTorch counts for each parameter, and Transformer Engine for each group."""
    for state in optimizer.state.values():
        if "step" in state:
            state["step"].fill_(steps)
    for group in optimizer.param_groups:
        if "step" in group:
            group["step"] = steps


def reset(optimizer: Optimizer) -> None:
    """Returns Adam to its state before the first step."""
    for moment in moments([optimizer]):
        moment.zero_()
    set_steps(optimizer, 0)


def configure(optimizers: Iterable[Optimizer], training: Training) -> None:
    """Applies `training.optimizer` to all weights alike. Megatron by itself would not decay biases and norms."""
    if not (settings := training.optimizer):
        return
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group.update(weight_decay=settings.weight_decay, betas=tuple(settings.betas), eps=settings.epsilon)


def set_lr(optimizers: Iterable[Optimizer], lr: float) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = lr


def clip_gradients(optimizers: Iterable[Optimizer], grad_norm: float, max_norm: float) -> None:
    """Scales the gradients down to `max_norm`, given their norm over all ranks."""
    if grad_norm <= max_norm:
        return
    gradients = [local(parameter.grad) for parameter in parameters(optimizers) if parameter.grad is not None]
    if gradients:
        torch._foreach_mul_(gradients, max_norm / (grad_norm + 1e-6))
