"""Lets Megatron run on a CPU, by answering its questions about CUDA. A GPU run never imports this module.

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
    """Work on a CPU is done by the time its call returns."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    wait_stream = wait_event = synchronize = __init__

    def record_event(self) -> "_Stream":
        return self


def _on_the_cpu(make: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(make)
    def redirected(*arguments: Any, **options: Any) -> torch.Tensor:
        return make(*arguments, **options | ({"device": "cpu"} if options.get("device") == "cuda" else {}))

    return redirected


@functools.cache
def install() -> None:
    """Call before anything imports Megatron."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    warnings.filterwarnings("ignore", module="megatron")  # One for each CUDA library that is missing.
    sys.modules["transformer_engine"] = None  # type: ignore[assignment]  # The CUDA image has it.
    answers = {
        "current_device": lambda: "cpu",
        "synchronize": lambda *_: None,
        "current_stream": _Stream,
        "stream": contextlib.nullcontext,
        "is_current_stream_capturing": lambda: False,
        "get_rng_state": lambda *_, **__: torch.get_rng_state(),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, answer)
    torch.cuda.random.get_rng_state = torch.cuda.get_rng_state
    # `with torch.device(...)` notes the functions that it steers on first use, and must not note our wrappers.
    with torch.device("cpu"):
        torch.empty(0)
    for name in ("zeros", "tensor"):
        setattr(torch, name, _on_the_cpu(getattr(torch, name)))
    tensor: Any = torch.Tensor
    tensor.cuda = lambda self, *_, **__: self
    # The optimizer tells float32 from bfloat16 by names such as "torch.cuda.FloatTensor".
    cast = tensor.type
    tensor.type = lambda self, *to, **how: cast(self, *to, **how) if to or how else cast(self).replace(".", ".cuda.")

    from megatron.core.transformer.moe import token_dispatcher

    setattr(torch.cuda, "Stream", _Stream)  # noqa: B010 - after the import, which evaluates it in annotations
    token_dispatcher.maybe_move_tensor_to_cpu = lambda counts, as_numpy=False, **_: (
        counts.numpy() if as_numpy and torch.is_tensor(counts) else counts
    )
