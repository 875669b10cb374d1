"""`torch.compile` for a GPU, where it fuses the element-wise work between matrix products.

`TORCHDYNAMO_DISABLE=1` turns it off. On a CPU it would take longer to compile than it saves.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

Function = TypeVar("Function", bound=Callable[..., Any])
# A layer is compiled with and without gradients, for each kind of attention, and for the policy and the critic.
_MAX_VARIANTS = 32
_MAX_COMPILERS = 4  # Each rank would start a process for each of the node's cores, within the pod's memory.


def for_device(function: Function, device: torch.device) -> Function:
    """Returns `function` itself on a CPU, and its compiled form on a GPU."""
    return cast(Function, _compile_once(function)) if device.type == "cuda" else function


def compile_layer(layer: nn.Module) -> None:
    """Compiles a transformer layer in place. Experts stay eager, since their shapes depend on the routing."""
    if not _has_experts(layer):
        layer.forward = _compile(layer.forward)
        return
    for child in layer.children():
        if not _has_experts(child):
            child.forward = _compile(child.forward)


def _has_experts(module: nn.Module) -> bool:
    return any("expert" in name or parameter.dim() > 2 for name, parameter in module.named_parameters())


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles once for any number of tokens. The model's own sizes stay constants, which makes for faster kernels."""
    from torch._inductor import config as inductor

    torch._dynamo.config.recompile_limit = _MAX_VARIANTS
    inductor.compile_threads = min(inductor.compile_threads or _MAX_COMPILERS, _MAX_COMPILERS)
    compiled = torch.compile(function)

    def call(*arguments: Any, **options: Any) -> Any:
        for value in tree_leaves((arguments, options)):
            if isinstance(value, Tensor) and value.dim():
                # Tokens are the first dimension, or follow a batch of one.
                token_axis = 1 if value.dim() > 1 and len(value) == 1 else 0
                torch._dynamo.maybe_mark_dynamic(value, token_axis)
        return compiled(*arguments, **options)

    return call


_compile_once = cache(_compile)
