"""Linear layers in float32 on a CPU, by oneDNN. PyTorch would take MKL, which is half as fast on AMD's processors."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_MIN_WEIGHTS = 2**16  # oneDNN builds a kernel for each new shape, which a smaller product would not repay.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns what `torch.nn.functional.linear` does, for tensors on a CPU."""
    if not (_HAS_ONEDNN and x.dtype == weight.dtype == torch.float32 and weight.numel() >= _MIN_WEIGHTS and x.numel()):
        return functional.linear(x, weight, bias)
    product: Tensor = _Product.apply(x.reshape(-1, x.shape[-1]), weight)  # type: ignore[no-untyped-call]
    product = product.view(*x.shape[:-1], -1)
    return product if bias is None else product + bias


def use_in(model: nn.Module) -> None:
    """Has the model's plain linear layers call `linear`. A subclass may compute something else."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.forward = partial(_forward, module)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, layer.weight, layer.bias)


class _Product(torch.autograd.Function):
    """The product of a matrix and the transpose of a weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _times_transposed(x, weight)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        needs_input_grad, needs_weight_grad = ctx.needs_input_grad
        grad_input = _times_transposed(grad_output, weight.T) if needs_input_grad else None
        # With two dimensions, the copy of a transpose is not vectorized.
        grad_weight = _times_transposed(grad_output.T[None].contiguous()[0], x.T) if needs_weight_grad else None
        return grad_input, grad_weight


def _times_transposed(left: Tensor, right: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return product
