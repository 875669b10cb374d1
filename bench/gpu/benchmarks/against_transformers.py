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
    """transformers gets the best of several micro-batch sizes, and nrl its defaults."""
    workload = workloads.readme_step(folder, tiny=tiny)
    ours = median(timing.repeated(NrlStep(workload)))
    gc.collect()
    torch.cuda.empty_cache()

    step, theirs = TransformersStep(workload, _MICRO_BATCH_SIZES[0]), {}
    for size in _MICRO_BATCH_SIZES:
        step.split(size)
        try:
            theirs[size] = median(timing.repeated(step))
        except torch.OutOfMemoryError:
            break
    ratio = min(theirs.values()) / ours
    return {
        "ratio": ratio,
        "tokensPerSecond": workload.tokens / ours,
        "transformersTokensPerSecond": {str(size): workload.tokens / seconds for size, seconds in theirs.items()},
        "target": _TARGET,
        "met": ratio >= _TARGET,
    }
