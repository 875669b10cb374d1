"""The training loop."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from nrl_trainer.report import StepResult
from nrl_trainer.run import Run

_DOING = {"sync": "syncing weights", "generate": "generating", "score": "scoring", "learn": "learning"}


def train(run: Run) -> None:
    """Goes on until the last step. A stop interrupts the waits for replies and rewards, and never the learning."""
    while run.step < run.spec.training.steps:
        run.watch.check()
        seconds: dict[str, float] = {}
        with _phase(run, seconds, "sync"):
            run.sync()
        with _phase(run, seconds, "generate"):
            run.request_ahead()
            groups = run.take()
        with _phase(run, seconds, "score"):
            scored = run.score(groups)
        with _phase(run, seconds, "learn"):
            update = run.learn(scored)
        run.record(StepResult(run.step, groups, scored, update, seconds))
        run.save_if_due()


@contextmanager
def _phase(run: Run, seconds: dict[str, float], name: str) -> Iterator[None]:
    run.watch.advance(f"{_DOING[name]} for step {run.step + 1}")
    started = time.perf_counter()
    yield
    seconds[name] = time.perf_counter() - started
