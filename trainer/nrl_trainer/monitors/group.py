"""The trainer's side of all monitors."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_api.status import Outcome
from nrl_api.storage.run_directory import Row
from nrl_trainer.monitors.client import MonitorClient
from nrl_trainer.monitors.protocol import MetricsPoint
from nrl_trainer.monitors.run_identity import describe_run

log = logging.getLogger(__name__)
CLOSE_SECONDS = 10.0
LAST_CLOSE_SECONDS = 300.0  # If no attempt may follow, which would send what is missing.


class MonitorGroup:
    """No method raises, and only `close` waits. `warn` may be called from other threads, one at a time."""

    def __init__(self, assignment: TrainingJobConfig, warn: Callable[[str | None], None]) -> None:
        self._assignment = assignment
        self._warn = warn
        wanted = assignment.spec.monitors if assignment.purpose == "training" else None
        self._names = wanted.names if wanted else []
        self._history: list[MetricsPoint] = []  # Each feed has a place in it, so an outage fills no queue.
        self._feeds: list[MonitorClient] = []
        self._troubles: dict[str, str] = {}
        self._telling = threading.Lock()

    def begin(self, step: int, rows: Sequence[Row], evaluations: Sequence[Row]) -> None:
        """The attempt goes on after `step`. The lists are the history so far."""
        self._tell()  # An earlier attempt's warning may still stand.
        if not self._names:
            return
        try:
            subject = describe_run(self._assignment, step)
        except OSError as error:
            for name in self._names:
                self._note(name, f"cannot use the run directory: {error}")
            return
        self._history += sorted((_point(int(row["step"]), row) for row in (*rows, *evaluations)), key=lambda p: p.step)
        self._feeds = [MonitorClient(name, subject, self._history, self._note) for name in self._names]

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._feeds:
            self._history.append(_point(step, metrics))
        for feed in self._feeds:
            feed.wake()

    def close(self, outcome: Outcome) -> None:
        feeds = self._feeds
        self._feeds = []
        seconds = self._patience(outcome)
        deadline = time.monotonic() + seconds
        for feed in feeds:
            feed.finish(outcome)
        for feed in feeds:
            if not feed.end_by(deadline) and feed.name not in self._troubles:
                self._note(feed.name, f"it did not take the last ones within {seconds:g} s")

    def _patience(self, outcome: Outcome) -> float:
        """A stop may have a grace period to keep. A monitor that is down should not delay the retry after a failure."""
        if outcome == "Stopped" or (outcome == "Failed" and self._troubles):
            return CLOSE_SECONDS
        # The operator takes a driver that is silent for longer than the deadline for frozen.
        return min(LAST_CLOSE_SECONDS, max(CLOSE_SECONDS, self._assignment.spec.deadlines.stall_seconds / 2))

    def _note(self, name: str, trouble: str | None) -> None:
        with self._telling:
            if (name in self._troubles) == bool(trouble):
                return  # The wording of an error changes from try to try, and would fill the log.
            if trouble:
                self._troubles[name] = trouble
            else:
                del self._troubles[name]
                log.info("spec.monitors.%s gets metrics again", name)
            self._tell()

    def _tell(self) -> None:
        troubles = (f"spec.monitors.{name} is missing metrics: {why}" for name, why in sorted(self._troubles.items()))
        try:
            self._warn("; ".join(troubles) or None)
        except OSError as error:
            log.warning("Cannot report on the monitors: %s", error)


def _point(step: int, metrics: Mapping[str, float]) -> MetricsPoint:
    """One name that is not valid Unicode would have a monitor refuse every step from there on."""
    values = {sys.intern(name.encode(errors="replace").decode()): float(value) for name, value in metrics.items()}
    values.pop("step", None)
    return MetricsPoint(step, values, time.time())
