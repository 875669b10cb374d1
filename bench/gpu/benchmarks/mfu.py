"""The MFU of a step of the README's manifest, whose model has 1.5B parameters."""

from pathlib import Path
from typing import Any

from bench.gpu.benchmarks import workloads
from bench.gpu.benchmarks.nrl_step import NrlStep

_TARGET = 0.4


def measure(folder: Path, *, tiny: bool) -> dict[str, Any]:
    """The target is for the defaults. Larger micro-batches show what more memory would buy."""
    step = NrlStep(workloads.readme_step(folder, tiny=tiny))
    metrics = step.metrics()
    metrics |= {"target": _TARGET, "met": (metrics["mfu"] or 0) >= _TARGET}
    for max_tokens in (8192, 16384):
        step.set_max_tokens(max_tokens)
        metrics[f"maxTokensPerDevice={max_tokens}"] = step.metrics()
    return metrics
