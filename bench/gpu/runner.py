"""Runs parts, each in a process of its own, and keeps their outcomes in one JSON file.

Parts that measure no time go first, several at once. Then each timed part has the machine to itself.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from bench.gpu.part import outcome_file
from nrl_api.protocol.job_config import TRAINER_ENVIRONMENT

# For vLLM in the parts that run at the same time. It could not measure its share of a GPU that others use too.
SHARED_GPU_ARGUMENTS = {
    "gpu_memory_utilization": 0.05,
    "kv_cache_memory_bytes": 2**24,
    "max_num_batched_tokens": 512,
    "max_num_seqs": 32,
}
_LOG_LINES = 150
_STACKS_SECONDS = 0.5
_ENVIRONMENT = TRAINER_ENVIRONMENT | {
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # The bundle has no FlashInfer, whose sampler takes no seeds anyway.
}


@dataclass(frozen=True)
class BundlePart:
    """One check or benchmark of the bundle."""

    name: str
    module: str  # Has `measure(folder, *, tiny, **options)`, which returns the metrics.
    seconds: float  # Its time limit.
    timed: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    compiles: bool = True  # Whether `torch.compile` is left on. It takes many seconds for each kind of model.


@dataclass(frozen=True)
class PartOutcome:
    """How a part ended."""

    seconds: float
    figures: dict[str, Any] | None = None  # The part's metrics, under the key that the output file has for them.
    error: str | None = None
    traceback: str | None = None
    log: list[str] | None = None  # The end of the part's output.


class PartRunner:
    """Runs parts within their time limits, and rewrites the output file after each."""

    def __init__(self, output: Path, folder: Path, *, tiny: bool, seconds: float) -> None:
        """`folder` is scratch space that the parts share. All of them together may take `seconds`."""
        self._output = output
        self._folder = folder
        self._tiny = tiny
        self._started = time.monotonic()
        self._deadline = self._started + seconds
        self._outcomes: dict[str, PartOutcome] = {}
        self._lock = threading.Lock()
        self._interrupted = threading.Event()

    def run(self, parts: Sequence[BundlePart]) -> bool:
        """Runs the parts, and returns whether all passed."""
        self._write(parts)
        cores = len(os.sched_getaffinity(0))
        untimed = [part for part in parts if not part.timed]
        concurrency = max(1, min(len(untimed), cores))
        threads = {"OMP_NUM_THREADS": str(cores // concurrency)}

        def run_and_record(part: BundlePart) -> None:
            outcome = self._run(part, {} if part.timed else threads)
            with self._lock:
                self._outcomes[part.name] = outcome
                self._write(parts)
                print(_row(part, outcome), flush=True)

        with ThreadPoolExecutor(concurrency) as pool:
            try:
                list(pool.map(run_and_record, untimed))
            except BaseException:
                self._interrupted.set()
                raise
        for part in parts:
            if part.timed:
                run_and_record(part)
        return self._passed(parts)

    def _run(self, part: BundlePart, variables: dict[str, str]) -> PartOutcome:
        started = time.monotonic()
        limit = min(part.seconds, self._deadline - started)
        if limit <= 0:
            return PartOutcome(0, error="no time was left for it; name it in another command, or raise --seconds")
        request_file = self._folder / f"{part.name}.part"
        log_file = self._folder / f"{part.name}.log"
        request = {"module": part.module, "folder": str(self._folder), "tiny": self._tiny, "options": part.options}
        request_file.write_text(json.dumps(request))
        if not part.compiles:
            variables = variables | {"TORCHDYNAMO_DISABLE": "1"}
        code = self._execute(request_file, log_file, variables, started + limit)

        seconds = round(time.monotonic() - started, 1)
        if code == 0 and outcome_file(request_file).exists():
            reported = json.loads(outcome_file(request_file).read_text())
        elif code is None:
            reported = {"error": f"it did not end in {limit:.0f} s"}
        else:
            reported = {"error": f"its process ended with code {code}"}
        reported["log"] = log_file.read_text(errors="replace").splitlines()[-_LOG_LINES:]
        return PartOutcome(seconds, **reported)

    def _execute(self, request_file: Path, log_file: Path, variables: dict[str, str], deadline: float) -> int | None:
        """The exit code, or None if time ran out. Whatever the part has started ends with it."""
        path = os.pathsep.join([str(Path(__file__).with_name("stand_in")), *filter(None, sys.path)])
        with log_file.open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-Xfaulthandler", "-m", "bench.gpu.part", str(request_file)],
                env=_ENVIRONMENT | variables | os.environ | {"PYTHONPATH": path},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            while process.poll() is None and time.monotonic() < deadline and not self._interrupted.is_set():
                time.sleep(0.05)
            code = process.poll()
            if code is None:
                os.killpg(process.pid, signal.SIGUSR1)  # The part and its actors write their stacks to the log.
                time.sleep(_STACKS_SECONDS)
            return code
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _passed(self, parts: Sequence[BundlePart]) -> bool:
        return all(part.name in self._outcomes and not self._outcomes[part.name].error for part in parts)

    def _write(self, parts: Sequence[BundlePart]) -> None:
        """Writes the output by way of a temporary file, so that it is complete wherever the command is interrupted."""
        document = {
            "passed": self._passed(parts),
            "tiny": self._tiny,
            "seconds": round(time.monotonic() - self._started, 1),
            "unfinished": [part.name for part in parts if part.name not in self._outcomes],
            "parts": {name: _document(outcome) for name, outcome in self._outcomes.items()},
        }
        temporary = self._output.with_name(f"{self._output.name}.tmp")
        temporary.write_text(json.dumps(document, indent=1) + "\n")
        temporary.replace(self._output)


def _document(outcome: PartOutcome) -> dict[str, Any]:
    fields = {name: value for name, value in asdict(outcome).items() if value is not None}
    return {"passed": not outcome.error} | fields


def _row(part: BundlePart, outcome: PartOutcome) -> str:
    """The error's first line, or else the metrics that are single values."""
    metrics = [
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in (outcome.figures or {}).items()
        if isinstance(value, int | float | str)
    ]
    detail = outcome.error.splitlines()[0] if outcome.error else ", ".join(metrics)
    return f"{part.name:<22}{'FAILED' if outcome.error else 'passed'}{outcome.seconds:>7.0f} s  {detail[:240]}"
