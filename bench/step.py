"""Times a GRPO step of ours and of TRL's, one after the other."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil

from bench import workload
from nrl_api import names

_HERE = Path(__file__).parent
_TRL_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34), "HF_HUB_DISABLE_TELEMETRY": "1"}


def _ours(folder: Path) -> list[str | Path]:
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in workload.rows()))
    spec = {
        "model": {"name": workload.MODEL, "dtype": "bfloat16"},
        "algorithm": {"groupSize": workload.SAMPLES},
        "data": {"train": {"path": "rows.jsonl"}, "maxPromptTokens": 128},
        "rewards": [{"name": "bench.workload:reward"}],
        "training": {"steps": workload.STEPS, "batchSize": workload.PROMPTS, "learningRate": workload.LEARNING_RATE},
        "rollout": {"maxNewTokens": workload.NEW_TOKENS},
    }
    run = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": {"name": "bench"}, "spec": spec}
    (folder / "run.json").write_text(json.dumps(run))
    plugin = Path(sys.executable).with_name("kubectl-nrl")
    return [plugin, "launch", "-f", folder / "run.json", "--local", "--output", folder / "run"]


def _memory(process: psutil.Process) -> int:
    total = 0
    with suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                usage = member.memory_full_info()
                total += getattr(usage, "pss", usage.uss)
    return total


def _time(command: list[str | Path], folder: Path, environment: dict[str, str]) -> dict[str, float]:
    clock, log, peak = folder / "clock", folder / "log", 0
    clock.write_text("")
    variables = os.environ | environment | {workload.CLOCK_VARIABLE: str(clock), "PYTHONPATH": str(_HERE.parent)}
    with log.open("w") as output, subprocess.Popen(command, env=variables, stdout=output, stderr=output) as process:
        watched = psutil.Process(process.pid)
        while process.poll() is None:
            peak = max(peak, _memory(watched))
            time.sleep(3)
    if process.returncode:
        sys.exit(f"{log.read_text()[-3000:]}\nerror: {command[0]} failed")
    # The first step warms up.
    seconds = [later - earlier for earlier, later in pairwise(map(float, clock.read_text().split()))][1:]
    return {"median": statistics.median(seconds), "least": min(seconds), "most": max(seconds), "peakGiB": peak / 2**30}


def measure() -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        results = {
            "nrl": _time(_ours(folder), folder, {}),
            "trl": _time([sys.executable, "-m", "bench.trl_grpo", folder / "trl"], folder, _TRL_ENVIRONMENT),
        }
    print(f"A GRPO step: {workload.PROMPTS} prompts × {workload.SAMPLES} samples × {workload.NEW_TOKENS} new tokens")
    for name, result in results.items():
        print(name, "{median:.1f} s ({least:.1f} to {most:.1f}), {peakGiB:.1f} GiB at the peak".format(**result))
    print(f"nrl runs at {results['trl']['median'] / results['nrl']['median']:.2f}× TRL's speed")
    return results
