"""The training loop."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nrl_trainer.report import StepResult
from nrl_trainer.run import Run


def train(run: Run, stop_requested: Callable[[], bool]) -> None:
    """Goes on until the last step or a request to stop. Either way, the last finished step is saved."""
    while run.step < run.spec.training.steps and not stop_requested():
        seconds: dict[str, float] = {}
        with _timed(seconds, "sync"):
            run.sync()
        with _timed(seconds, "generate"):
            run.request_ahead()
            groups = run.take()
        with _timed(seconds, "score"):
            scored = run.scorer.score(groups)
        with _timed(seconds, "learn"):
            update = run.learn(scored)
        run.report.step(StepResult(run.step, groups, scored, update, seconds))
        if run.step % run.spec.checkpoints.every_steps == 0:
            run.save()
    run.save()


@contextmanager
def _timed(seconds: dict[str, float], phase: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    seconds[phase] = time.perf_counter() - started
