"""Tokens a second for Qwen3-0.6B's shape, with samples of 16k tokens."""

from pathlib import Path
from typing import Any

from bench.gpu.benchmarks import workloads
from bench.gpu.benchmarks.nrl_step import NrlStep

_TARGET = 24_000


def measure(folder: Path, *, tiny: bool) -> dict[str, Any]:
    metrics = NrlStep(workloads.long_samples(folder, tiny=tiny)).metrics()
    return metrics | {"target": _TARGET, "met": metrics["tokensPerSecond"] >= _TARGET}
