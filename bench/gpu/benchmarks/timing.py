"""Wall-clock times that include the GPU's work."""

import time
from collections.abc import Callable

import torch

_WARM_UP = 2
_REPEATS = 3


def seconds(work: Callable[[], object]) -> float:
    _wait_for_the_gpu()
    started = time.perf_counter()
    work()
    _wait_for_the_gpu()
    return time.perf_counter() - started


def repeated(work: Callable[[], object]) -> list[float]:
    """The seconds of three runs, after two that compile and allocate."""
    return [seconds(work) for _ in range(_WARM_UP + _REPEATS)][_WARM_UP:]


def _wait_for_the_gpu() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
