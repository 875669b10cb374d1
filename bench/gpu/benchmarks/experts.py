"""The README's step, with three layers of Qwen3-30B-A3B's shape."""

from pathlib import Path
from typing import Any

from bench.gpu.benchmarks import workloads
from bench.gpu.benchmarks.nrl_step import NrlStep


def measure(folder: Path, *, tiny: bool) -> dict[str, Any]:
    return NrlStep(workloads.readme_step(folder, tiny=tiny, shape="qwen3-30b-a3b-three-layers")).metrics()
