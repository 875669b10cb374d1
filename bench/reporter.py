"""Measures the reporter's peak memory and CPU time for a short run and a long one. It needs no cluster."""

import io
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from bench.measurement import Measurement
from nrl_api.protocol.channel import Channel
from nrl_api.protocol.events import ProgressUpdate
from nrl_api.protocol.job_config import JobConfig
from nrl_api.protocol.progress import progress_of
from nrl_api.spec.root import Spec
from nrl_operator.reporter.attempts import AttemptTracker

_SHORT_STEPS = 1000
_LONG_STEPS = 100_000
_PROGRAM = {"entrypoint": ["true"]}
_TRAINER = {"model": {"name": "a/b"}, "data": {"train": {"path": "a.jsonl"}}, "rewards": [{"name": "math"}]}
_CASES = {
    "a program that reports": ("program", 1),
    "its next attempt": ("program", 2),
    "our trainer": ("trainer", 1),
}


def measure() -> Iterator[Measurement]:
    with tempfile.TemporaryDirectory() as folder:
        for title, (kind, attempt) in _CASES.items():
            short_peak, _ = _in_a_process(folder, kind, attempt, _SHORT_STEPS)
            long_peak, seconds = _in_a_process(folder, kind, attempt, _LONG_STEPS)
            what = f"The reporter's memory for {_LONG_STEPS:,} steps of {title}"
            yield Measurement(what, "MB", [long_peak], f"for {_SHORT_STEPS:,}", [short_peak], at_most=1.25)
            yield Measurement("Its CPU time to read them all", "s", [seconds])


def _in_a_process(*arguments: object) -> list[float]:
    return list(json.loads(subprocess.check_output([sys.executable, "-m", "bench.reporter", *map(str, arguments)])))


def _follow(folder: Path, kind: str, attempt: int, steps: int) -> tuple[float, float]:
    """Has a reporter read an attempt's reports, and returns its peak memory in MB and its CPU seconds.

    A first attempt reports all steps, with 32 metrics each. A later one takes the last step again.
    """
    job = f"a-attempt-{attempt}"
    channel = folder / f"head-{attempt}" / job
    channel.mkdir(parents=True)
    spec = Spec.model_validate(_PROGRAM if kind == "program" else _TRAINER)
    paths = {"run_directory": str(folder / "run"), "channel": str(channel), "door": str(channel)}
    metrics = {f"train/metric_{number}": random.random() for number in range(31)} | {"reward": 0.5}
    progress = progress_of(0, steps, [metrics] * 60, 0)
    with (channel / "progress.jsonl").open("w") as reports:
        for step in range(1 if attempt == 1 else steps, steps + 1):
            if kind == "program":
                reports.write(json.dumps({"step": step, "metrics": metrics}) + "\n")
            else:
                Channel(channel, attempt).send(ProgressUpdate(progress=progress.model_copy(update={"step": step})))

    started_at = time.process_time()
    attempts = AttemptTracker(channel.parent, folder / "ray", io.BytesIO())
    attempts.register(job, JobConfig.model_validate({"name": "a", "attempt": attempt, "spec": spec, **paths}))
    while not (reported := attempts.summary(job).progress) or reported.step < steps:
        attempts.catch_up()
        time.sleep(0.01)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000, time.process_time() - started_at


if __name__ == "__main__":
    root, kind_of_run, number, count = sys.argv[1:]
    print(json.dumps(_follow(Path(root, f"{kind_of_run}-{count}"), kind_of_run, int(number), int(count))))
