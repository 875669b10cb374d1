"""Measures where a step's time goes."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PHASE_DESCRIPTIONS = {
    "sync": "syncing weights",
    "generate": "generating",
    "score": "scoring",
    "read": "reading the batch",
    "buffer": "writing to the buffer",
    "learn": "learning",
}
METRICS = tuple(f"{phase}Seconds" for phase in ("step", *_PHASE_DESCRIPTIONS, "save", "evaluate", "idle"))


class Stopwatch:
    """The seconds of one step or evaluation, by phase."""

    def __init__(self, on_phase: Callable[[str], None], subject: str) -> None:
        """`subject` is as in "step 3". `on_phase` is told of each phase that begins, as in "scoring for step 3"."""
        self._on_phase = on_phase
        self._subject = subject
        self._phase_seconds: dict[str, float] = defaultdict(float)
        self._seconds_between_steps: dict[str, float] = defaultdict(float)
        self._created_at = time.perf_counter()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Times a part of the step."""
        self._on_phase(f"{_PHASE_DESCRIPTIONS[name]} for {self._subject}")
        started = time.perf_counter()
        yield
        self._phase_seconds[name] += time.perf_counter() - started

    @contextmanager
    def between_steps(self, name: str) -> Iterator[None]:
        """Times what holds the step up, but is no part of it."""
        started = time.perf_counter()
        yield
        self._seconds_between_steps[name] += time.perf_counter() - started

    def seconds(self, phase: str) -> float:
        return self._phase_seconds[phase]

    def metrics(self) -> dict[str, float]:
        seconds = {**self._phase_seconds, "save": 0, **self._seconds_between_steps}
        seconds["idle"] = max(0, time.perf_counter() - self._created_at - sum(seconds.values()))
        step_seconds = sum(self._phase_seconds.values())
        return {"stepSeconds": step_seconds} | {f"{name}Seconds": value for name, value in seconds.items()}
