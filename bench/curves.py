"""Trains each RL preset's example as it is written, and gives its curve of rewards."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from bench.measurement import Measurement
from bench.trainers import PLUGIN
from nrl_api.spec.presets import ONLINE
from nrl_api.storage.run_directory import RunDirectory

_EXAMPLES = Path(__file__).parents[1] / "examples/algorithms"
_END_STEPS = 3  # The mean of so many steps stands for each end of a curve.


def measure() -> Iterator[Measurement]:
    for preset in ONLINE:
        if preset == "distill":  # Its example has no reward.
            continue
        curve = _train(_EXAMPLES / f"{preset.replace('+', '-plus')}.yaml")
        first = fmean(curve[:_END_STEPS])
        last = fmean(curve[-_END_STEPS:])
        yield Measurement(f"{preset}: the reward's rise from {first:.2f}", "", [last - first], at_least=0.3)


def _train(example: Path) -> list[float]:
    with tempfile.TemporaryDirectory() as output:
        command: list[str | Path] = [PLUGIN, "launch", "-f", example, "--local", "--output", output]
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
        if result.returncode:
            sys.exit(f"{result.stdout[-3000:]}\nerror: {example.name} failed")
        return [row["reward"] for row in RunDirectory(output).metrics()]
