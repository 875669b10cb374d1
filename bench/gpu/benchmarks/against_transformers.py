"""A step of the README's manifest, beside a tuned one of transformers on the same batch."""

import gc
from pathlib import Path
from statistics import median
from typing import Any

import torch

from bench.gpu.benchmarks import timing, workloads
from bench.gpu.benchmarks.nrl_step import NrlStep
from bench.gpu.benchmarks.transformers_step import TransformersStep

_TARGET = 1.5
_MICRO_BATCH_SIZES = (8, 16, 24)  # The last takes most of an H100's memory.


def measure(folder: Path, *, tiny: bool) -> dict[str, Any]:
    """nrl has its defaults. transformers gets the best of several micro-batch sizes, and then compiled layers too."""
    workload = workloads.readme_step(folder, tiny=tiny)
    nrl_seconds = median(timing.repeated(NrlStep(workload)))
    gc.collect()
    torch.cuda.empty_cache()
    torch.backends.cuda.enable_cudnn_sdp(True)  # PyTorch's default, which nrl has changed.

    step = TransformersStep(workload, _MICRO_BATCH_SIZES[0])
    eager_seconds = {}
    for size in _MICRO_BATCH_SIZES:
        step.split(size)
        try:
            eager_seconds[size] = median(timing.repeated(step))
        except torch.OutOfMemoryError:
            break
    step.split(min(eager_seconds, key=eager_seconds.__getitem__))
    step.compile_layers()
    compiled_seconds = median(timing.repeated(step))
    ratio = min(compiled_seconds, *eager_seconds.values()) / nrl_seconds
    return {
        "ratio": ratio,
        "ratioToEager": min(eager_seconds.values()) / nrl_seconds,
        "tokensPerSecond": workload.tokens / nrl_seconds,
        "eagerTokensPerSecond": {str(size): workload.tokens / seconds for size, seconds in eager_seconds.items()},
        "compiledTokensPerSecond": workload.tokens / compiled_seconds,
        "target": _TARGET,
        "met": ratio >= _TARGET,
    }
