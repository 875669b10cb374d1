"""Lets Megatron run on a CPU, by stubbing out the CUDA calls that it makes. A GPU run never imports this module.

The layers, the schedules, the gradient buffers and the optimizer stay Megatron's own.
"""

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch


class _Stream:
    """A CUDA stream that does nothing. Work on a CPU is done by the time its call returns."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    wait_stream = wait_event = synchronize = __init__

    def record_event(self) -> "_Stream":
        return self


def _redirected_to_cpu(make: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Wraps a function that makes tensors, so that it takes the CPU where it is asked for CUDA."""

    @functools.wraps(make)
    def redirected(*arguments: Any, **options: Any) -> torch.Tensor:
        if options.get("device") == "cuda":
            options["device"] = "cpu"
        return make(*arguments, **options)

    return redirected


def _with_cuda_type_names(tensor_type: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `Tensor.type`. The optimizer tells float32 from bfloat16 by names such as "torch.cuda.FloatTensor"."""

    def renamed(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        if arguments or options:  # It is a cast.
            return tensor_type(tensor, *arguments, **options)
        return tensor_type(tensor).replace(".", ".cuda.")

    return renamed


@functools.cache
def install() -> None:
    """Patches torch for this process. Call it before anything imports Megatron."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    warnings.filterwarnings("ignore", module="megatron")  # One for each CUDA library that is missing.
    sys.modules["transformer_engine"] = None  # type: ignore[assignment]  # The CUDA image has it.
    stubs = {
        "current_device": lambda: "cpu",
        "synchronize": lambda *_: None,
        "current_stream": _Stream,
        "stream": contextlib.nullcontext,
        "is_current_stream_capturing": lambda: False,
        "get_rng_state": lambda *_, **__: torch.get_rng_state(),
    }
    for name, stub in stubs.items():
        setattr(torch.cuda, name, stub)
    torch.cuda.random.get_rng_state = torch.cuda.get_rng_state
    # `with torch.device(...)` notes the functions that it steers on first use, and must not note our wrappers.
    with torch.device("cpu"):
        torch.empty(0)
    for name in ("zeros", "tensor"):
        setattr(torch, name, _redirected_to_cpu(getattr(torch, name)))
    tensor_class: Any = torch.Tensor
    tensor_class.cuda = lambda self, *_, **__: self
    tensor_class.type = _with_cuda_type_names(tensor_class.type)

    from megatron.core.transformer.moe import token_dispatcher

    setattr(torch.cuda, "Stream", _Stream)  # noqa: B010 - after the import, which evaluates it in annotations
    token_dispatcher.maybe_move_tensor_to_cpu = lambda counts, as_numpy=False, **_: (
        counts.numpy() if as_numpy and torch.is_tensor(counts) else counts
    )
