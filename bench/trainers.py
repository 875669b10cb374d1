"""Runs a trainer on a workload, and observes it from outside: when it logs each step, and how much memory it has."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import psutil

from bench.work import GROUP_SIZE, MODEL, TrainingWorkload
from nrl_api import names
from nrl_api.schema.base import Json
from nrl_api.storage.run_directory import Row, RunDirectory
from nrl_operator.manifests.merge import merge

PLUGIN = Path(sys.executable).with_name("kubectl-nrl")
_STEP = re.compile(r"\bStep \d+/\d+: (?:reward (\S+?),?\s)?")
_MEMORY_SECONDS = 0.5
# glibc then keeps what it has been given, which spares TRL the page faults of each pass.
_TRL_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}


@dataclass
class TrainerTrace:
    """What was observed of one run of a trainer."""

    step_ends: list[float] = field(default_factory=list)  # In seconds since the process began.
    rewards: list[float] = field(default_factory=list)
    peak_gib: float = 0
    log: list[str] = field(default_factory=list)
    metrics: list[Row] = field(default_factory=list)  # Only ours has any.


def run_nrl(work: TrainingWorkload, changes: Json | None = None) -> TrainerTrace:
    """Runs the workload with `launch --local`. `changes` are merged into its spec."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in work.rows))
        file = folder / "run.json"
        file.write_text(json.dumps(merge(_manifest(work), {"spec": changes or {}})))
        trace = _run_and_trace([PLUGIN, "launch", "-f", file, "--local", "--output", folder / "run"], {}, work)
        trace.metrics = RunDirectory(folder / "run").metrics()
        return trace


def run_trl(work: TrainingWorkload) -> TrainerTrace:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "work.json").write_text(json.dumps(asdict(work)))
        return _run_and_trace([sys.executable, "-m", "bench.trl_peer", scratch], _TRL_ALLOCATOR, work)


def _manifest(work: TrainingWorkload) -> Json:
    """Returns a run of the workload. All else is left at its default, except that neither trainer saves on the way."""
    spec: Json = {
        "model": {"name": MODEL, "dtype": "float32" if work.float32 else "auto"},
        "algorithm": {"name": work.algorithm},
        "data": {"train": {"path": "rows.jsonl"}, "maxPromptTokens": 256},
        "training": {
            "steps": work.steps,
            "batchSize": work.batch_size,
            "learningRate": work.learning_rate,
            "seed": work.seed,
        },
        "checkpoints": {"everySteps": work.steps},
    }
    if work.algorithm == "grpo":
        spec["algorithm"]["groupSize"] = GROUP_SIZE
        spec |= {"rewards": [{"name": work.reward}], "rollout": {"maxNewTokens": work.new_tokens}}
    return {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": {"name": "bench"}, "spec": spec}


def _run_and_trace(command: list[str | Path], variables: dict[str, str], work: TrainingWorkload) -> TrainerTrace:
    variables = os.environ | variables | {"PYTHONPATH": str(Path(__file__).parents[1]), "HF_HUB_DISABLE_TELEMETRY": "1"}
    trace = TrainerTrace()
    started = time.monotonic()
    with subprocess.Popen(
        command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout or ():
            trace.log.append(line)
            if step := _STEP.search(line):
                trace.step_ends.append(time.monotonic() - started)
                trace.rewards.append(float(step[1] or 0))
                if len(trace.step_ends) == work.memory_after_step:
                    threading.Thread(target=_track_peak_memory, args=(process, trace), daemon=True).start()
                if work.until_reward and trace.rewards[-1] >= work.until_reward:
                    _terminate(process)
                    return trace
    if process.returncode or work.until_reward:
        log_end = "".join(trace.log[-40:])
        sys.exit(f"{log_end}\nerror: {command[:3]} {'failed' if process.returncode else 'did not learn'}")
    return trace


def _process_tree(process: "subprocess.Popen[str]") -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(process.pid)
        return [root, *root.children(recursive=True)]
    return []


def _track_peak_memory(process: "subprocess.Popen[str]", trace: TrainerTrace) -> None:
    while process.poll() is None:
        total = 0
        for descendant in _process_tree(process):
            with suppress(psutil.NoSuchProcess):
                usage = descendant.memory_full_info()
                total += getattr(usage, "pss", usage.uss)
        trace.peak_gib = max(trace.peak_gib, total / 2**30)
        time.sleep(_MEMORY_SECONDS)


def _terminate(process: "subprocess.Popen[str]") -> None:
    """Signals twice, as a user would who wants no checkpoint. The next trainer must have the machine to itself."""
    processes = _process_tree(process)
    for _ in range(2):
        process.send_signal(signal.SIGTERM)
        time.sleep(0.5)
    psutil.wait_procs(processes, timeout=60)
