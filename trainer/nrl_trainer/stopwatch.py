"""Where a step's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from nrl_trainer.watch import Watch

_DOING = {
    "sync": "syncing weights",
    "generate": "generating",
    "score": "scoring",
    "read": "reading the batch",
    "buffer": "writing to the buffer",
    "learn": "learning",
}
METRICS = tuple(f"{phase}Seconds" for phase in ("step", *_DOING))


class Stopwatch:
    def __init__(self, watch: Watch, purpose: str) -> None:
        """`purpose` is as in "step 3"."""
        self._watch, self._purpose = watch, purpose
        self._seconds: dict[str, float] = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._watch.advance(f"{_DOING[name]} for {self._purpose}")
        started = time.perf_counter()
        yield
        self._seconds[name] = self._seconds.get(name, 0) + time.perf_counter() - started

    def metrics(self) -> dict[str, float]:
        phases = {f"{phase}Seconds": seconds for phase, seconds in self._seconds.items()}
        return {"stepSeconds": sum(self._seconds.values())} | phases
