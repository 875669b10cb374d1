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

_LOG_LINES = 150
_STACKS_SECONDS = 0.5
_ENVIRONMENT = TRAINER_ENVIRONMENT | {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


@dataclass(frozen=True)
class Part:
    name: str
    module: str  # Has `measure(folder, *, tiny, **options)`, which returns the figures.
    seconds: float  # Its time limit.
    timed: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    compiles: bool = True  # Whether `torch.compile` is left on. It takes many seconds for each kind of model.


@dataclass(frozen=True)
class Outcome:
    seconds: float
    figures: dict[str, Any] | None = None
    error: str | None = None
    traceback: str | None = None
    log: list[str] | None = None  # The end of a failed part's output.


class Runner:
    def __init__(self, output: Path, folder: Path, *, tiny: bool, seconds: float) -> None:
        """`folder` is scratch space that the parts share. All of them together may take `seconds`."""
        self._output = output
        self._folder = folder
        self._tiny = tiny
        self._started = time.monotonic()
        self._deadline = self._started + seconds
        self._outcomes: dict[str, Outcome] = {}
        self._lock = threading.Lock()
        self._interrupted = threading.Event()

    def run(self, parts: Sequence[Part]) -> bool:
        """Whether all passed."""
        self._write(parts)
        cores = len(os.sched_getaffinity(0))
        untimed = [part for part in parts if not part.timed]
        at_once = max(1, min(len(untimed), cores * 3 // 4))
        threads = {"OMP_NUM_THREADS": str(cores // at_once)}

        def run_and_record(part: Part) -> None:
            outcome = self._run(part, {} if part.timed else threads)
            with self._lock:
                self._outcomes[part.name] = outcome
                self._write(parts)
                print(_row(part, outcome), flush=True)

        with ThreadPoolExecutor(at_once) as pool:
            try:
                list(pool.map(run_and_record, untimed))
            except BaseException:
                self._interrupted.set()
                raise
        for part in parts:
            if part.timed:
                run_and_record(part)
        return self._passed(parts)

    def _run(self, part: Part, variables: dict[str, str]) -> Outcome:
        started = time.monotonic()
        limit = min(part.seconds, self._deadline - started)
        if limit <= 0:
            return Outcome(0, error="no time was left for it; name it in another command, or raise --seconds")
        order_file = self._folder / f"{part.name}.part"
        log_file = self._folder / f"{part.name}.log"
        order = {"module": part.module, "folder": str(self._folder), "tiny": self._tiny, "options": part.options}
        order_file.write_text(json.dumps(order))
        if not part.compiles:
            variables = variables | {"TORCHDYNAMO_DISABLE": "1"}
        code = self._execute(order_file, log_file, variables, started + limit)

        seconds = round(time.monotonic() - started, 1)
        if code == 0 and outcome_file(order_file).exists():
            reported = json.loads(outcome_file(order_file).read_text())
        elif code is None:
            reported = {"error": f"it did not end in {limit:.0f} s"}
        else:
            reported = {"error": f"its process ended with code {code}"}
        if "error" in reported:
            reported["log"] = log_file.read_text(errors="replace").splitlines()[-_LOG_LINES:]
        return Outcome(seconds, **reported)

    def _execute(self, order_file: Path, log_file: Path, variables: dict[str, str], deadline: float) -> int | None:
        """The exit code, or None if time ran out. Whatever the part has started ends with it."""
        path = os.pathsep.join([str(Path(__file__).with_name("stand_in")), *filter(None, sys.path)])
        with log_file.open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-Xfaulthandler", "-m", "bench.gpu.part", str(order_file)],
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

    def _passed(self, parts: Sequence[Part]) -> bool:
        return all(part.name in self._outcomes and not self._outcomes[part.name].error for part in parts)

    def _write(self, parts: Sequence[Part]) -> None:
        """By way of a draft, so that the file is whole wherever the command is cut off."""
        document = {
            "passed": self._passed(parts),
            "tiny": self._tiny,
            "seconds": round(time.monotonic() - self._started, 1),
            "unfinished": [part.name for part in parts if part.name not in self._outcomes],
            "parts": {name: _document(outcome) for name, outcome in self._outcomes.items()},
        }
        draft = self._output.with_name(f"{self._output.name}.draft")
        draft.write_text(json.dumps(document, indent=1) + "\n")
        draft.replace(self._output)


def _document(outcome: Outcome) -> dict[str, Any]:
    known = {name: value for name, value in asdict(outcome).items() if value is not None}
    return {"passed": not outcome.error} | known


def _row(part: Part, outcome: Outcome) -> str:
    """The error's first line, or else the figures that are single values."""
    figures = [
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in (outcome.figures or {}).items()
        if isinstance(value, int | float | str)
    ]
    detail = outcome.error.splitlines()[0] if outcome.error else ", ".join(figures)
    return f"{part.name:<22}{'FAILED' if outcome.error else 'passed'}{outcome.seconds:>7.0f} s  {detail[:240]}"
