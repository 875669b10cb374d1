"""Trains each RL preset's example as it is written, and gives its curve of rewards."""

import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from nrl_api.presets import ONLINE
from nrl_api.run_directory import RunDirectory

TARGET = 0.3
_EXAMPLES = Path(__file__).parents[1] / "examples/algorithms"
_ENDS = 3  # Steps whose mean stands for each end of a curve.


def measure() -> dict[str, list[float]]:
    print(f"The mean reward of the first and of the last {_ENDS} steps")
    curves = {}
    for preset in ONLINE:
        curves[preset] = curve = _train(_EXAMPLES / f"{preset.replace('+', '-plus')}.yaml")
        print("{:12} {:.2f} to {:.2f}".format(preset, *_ends(curve)), flush=True)
    return curves


def short_of_the_target(curves: dict[str, list[float]]) -> list[str]:
    ends = {preset: _ends(curve) for preset, curve in curves.items()}
    return [preset for preset, (first, last) in ends.items() if last - first < TARGET]


def _ends(curve: list[float]) -> tuple[float, float]:
    return fmean(curve[:_ENDS]), fmean(curve[-_ENDS:])


def _train(example: Path) -> list[float]:
    with tempfile.TemporaryDirectory() as output:
        plugin = Path(sys.executable).with_name("kubectl-nrl")
        command: list[str | Path] = [plugin, "launch", "-f", example, "--local", "--output", output]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
        if done.returncode:
            sys.exit(f"{done.stdout[-3000:]}\nerror: {example.name} failed")
        return [row["reward"] for row in RunDirectory(output).metrics()]
