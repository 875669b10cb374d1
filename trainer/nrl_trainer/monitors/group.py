"""The driver's one interface to all of a run's monitors."""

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
    """Passes metrics on to each monitor, and turns their errors into one warning.

    No method raises, and only `close` waits. `warn` may be called from other threads, one at a time.
    """

    def __init__(self, job_config: TrainingJobConfig, warn: Callable[[str | None], None]) -> None:
        self._job_config = job_config
        self._warn = warn
        settings = job_config.spec.monitors if job_config.purpose == "training" else None
        self._names = settings.names if settings else []
        self._history: list[MetricsPoint] = []  # Each client has its own offset in it, so an outage fills no queue.
        self._clients: list[MonitorClient] = []
        self._errors: dict[str, str] = {}
        self._status_lock = threading.Lock()

    def begin(self, step: int, rows: Sequence[Row], evaluations: Sequence[Row]) -> None:
        """Starts the monitors for an attempt that goes on after `step`. The rows are the history so far."""
        self._publish_warning()  # An earlier attempt's warning may still stand.
        if not self._names:
            return
        try:
            run_info = describe_run(self._job_config, step)
        except OSError as error:
            for name in self._names:
                self._on_status(name, f"cannot use the run directory: {error}")
            return
        points = [_point(int(row["step"]), row) for row in (*rows, *evaluations)]
        self._history += sorted(points, key=lambda point: point.step)
        self._clients = [MonitorClient(name, run_info, self._history, self._on_status) for name in self._names]

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._clients:
            self._history.append(_point(step, metrics))
        for client in self._clients:
            client.notify()

    def close(self, outcome: Outcome) -> None:
        clients = self._clients
        self._clients = []
        seconds = self._close_timeout(outcome)
        deadline = time.monotonic() + seconds
        for client in clients:
            client.finish(outcome)
        for client in clients:
            if not client.join(deadline) and client.name not in self._errors:
                self._on_status(client.name, f"it did not take the last ones within {seconds:g} s")

    def _close_timeout(self, outcome: Outcome) -> float:
        """Returns how long to wait for the last metrics to arrive."""
        # A stop may have a grace period to keep. A monitor that is down should not delay the retry after a failure.
        if outcome == "Stopped" or (outcome == "Failed" and self._errors):
            return CLOSE_SECONDS
        # The operator takes a driver that is silent for longer than the deadline for frozen.
        return min(LAST_CLOSE_SECONDS, max(CLOSE_SECONDS, self._job_config.spec.deadlines.stall_seconds / 2))

    def _on_status(self, name: str, error: str | None) -> None:
        with self._status_lock:
            if (name in self._errors) == bool(error):
                return  # The wording of an error changes from try to try, and would fill the log.
            if error:
                self._errors[name] = error
            else:
                del self._errors[name]
                log.info("spec.monitors.%s gets metrics again", name)
            self._publish_warning()

    def _publish_warning(self) -> None:
        lines = (f"spec.monitors.{name} is missing metrics: {error}" for name, error in sorted(self._errors.items()))
        try:
            self._warn("; ".join(lines) or None)
        except OSError as error:
            log.warning("Cannot report on the monitors: %s", error)


def _point(step: int, metrics: Mapping[str, float]) -> MetricsPoint:
    # One name that is not valid Unicode would have a monitor refuse every step from there on.
    values = {sys.intern(name.encode(errors="replace").decode()): float(value) for name, value in metrics.items()}
    values.pop("step", None)
    return MetricsPoint(step, values, time.time())
