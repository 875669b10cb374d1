"""Where a step's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from nrl_trainer.driver.watchdog import Watchdog

_DOING = {
    "sync": "syncing weights",
    "generate": "generating",
    "score": "scoring",
    "read": "reading the batch",
    "buffer": "writing to the buffer",
    "learn": "learning",
}
METRICS = tuple(f"{phase}Seconds" for phase in ("step", *_DOING, "save", "evaluate", "idle"))


class Stopwatch:
    def __init__(self, watch: Watchdog, purpose: str) -> None:
        """`purpose` is as in "step 3"."""
        self._watch = watch
        self._purpose = purpose
        self._seconds: dict[str, float] = {}
        self._before: dict[str, float] = {}
        self._made_at = time.perf_counter()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._watch.advance(f"{_DOING[name]} for {self._purpose}")
        started = time.perf_counter()
        yield
        self._seconds[name] = self._seconds.get(name, 0) + time.perf_counter() - started

    @contextmanager
    def before(self, name: str) -> Iterator[None]:
        """What holds the step up, but is no part of it."""
        started = time.perf_counter()
        yield
        self._before[name] = self._before.get(name, 0) + time.perf_counter() - started

    def seconds(self, phase: str) -> float:
        return self._seconds[phase]

    def metrics(self) -> dict[str, float]:
        known = self._seconds | {"save": 0} | self._before
        known["idle"] = max(0, time.perf_counter() - self._made_at - sum(known.values()))
        return {"stepSeconds": sum(self._seconds.values())} | {f"{name}Seconds": each for name, each in known.items()}
