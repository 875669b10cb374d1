"""Has a trainer do some work, and watches it from outside: when it logs each step, and how much memory it has."""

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

from bench.work import MODEL, SAMPLES, Work
from nrl_api import names
from nrl_api.schema.base import Json
from nrl_api.storage.run_directory import Row, RunDirectory

PLUGIN = Path(sys.executable).with_name("kubectl-nrl")
_STEP = re.compile(r"\bStep \d+/\d+: (?:reward (\S+?),?\s)?")
_MEMORY_SECONDS = 0.5
# glibc then keeps what it has been given, which spares TRL the page faults of each pass.
_TRL_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}


@dataclass
class Seen:
    ends: list[float] = field(default_factory=list)  # Of the steps, in seconds since the process began.
    rewards: list[float] = field(default_factory=list)
    peak_gib: float = 0
    metrics: list[Row] = field(default_factory=list)  # Only ours has any.


def ours(work: Work) -> Seen:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in work.rows))
        (file := folder / "run.json").write_text(json.dumps(_manifest(work)))
        seen = _watch([PLUGIN, "launch", "-f", file, "--local", "--output", folder / "run"], {}, work)
        seen.metrics = RunDirectory(folder / "run").metrics()
        return seen


def trl(work: Work) -> Seen:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "work.json").write_text(json.dumps(asdict(work)))
        return _watch([sys.executable, "-m", "bench.trl_peer", scratch], _TRL_ALLOCATOR, work)


def _manifest(work: Work) -> Json:
    """All that is not the work is left at its default, but that neither trainer saves on the way."""
    spec: Json = {
        "model": {"name": MODEL},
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
        spec["algorithm"]["groupSize"] = SAMPLES
        spec |= {"rewards": [{"name": work.reward}], "rollout": {"maxNewTokens": work.new_tokens}}
    return {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": {"name": "bench"}, "spec": spec}


def _watch(command: list[str | Path], variables: dict[str, str], work: Work) -> Seen:
    variables = os.environ | variables | {"PYTHONPATH": str(Path(__file__).parents[1]), "HF_HUB_DISABLE_TELEMETRY": "1"}
    seen = Seen()
    log = []
    started = time.monotonic()
    with subprocess.Popen(
        command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout or ():
            log.append(line)
            if step := _STEP.search(line):
                seen.ends.append(time.monotonic() - started)
                seen.rewards.append(float(step[1] or 0))
                if len(seen.ends) == work.weighed_after:
                    threading.Thread(target=_note_memory, args=(process, seen), daemon=True).start()
                if work.until_reward and seen.rewards[-1] >= work.until_reward:
                    _end(process)
                    return seen
    if process.returncode or work.until_reward:
        sys.exit(f"{''.join(log[-40:])}\nerror: {command[:3]} {'failed' if process.returncode else 'did not learn'}")
    return seen


def _family(process: "subprocess.Popen[str]") -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        first = psutil.Process(process.pid)
        return [first, *first.children(recursive=True)]
    return []


def _note_memory(process: "subprocess.Popen[str]", seen: Seen) -> None:
    while process.poll() is None:
        total = 0
        for member in _family(process):
            with suppress(psutil.NoSuchProcess):
                usage = member.memory_full_info()
                total += getattr(usage, "pss", usage.uss)
        seen.peak_gib = max(seen.peak_gib, total / 2**30)
        time.sleep(_MEMORY_SECONDS)


def _end(process: "subprocess.Popen[str]") -> None:
    """Twice, as a user would who wants no checkpoint. The next trainer must have the machine to itself."""
    family = _family(process)
    for _ in range(2):
        process.send_signal(signal.SIGTERM)
        time.sleep(0.5)
    psutil.wait_procs(family, timeout=60)
