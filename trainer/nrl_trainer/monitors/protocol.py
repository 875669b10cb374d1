"""What a monitor is told, and what it must do."""

from dataclasses import dataclass
from typing import Protocol

from nrl_api.schema.base import Json
from nrl_api.status import Outcome

DEFAULT_PROJECT = "nrl"


@dataclass(frozen=True)
class MonitoredRun:
    """The run, as a monitor knows it."""

    id: str
    name: str
    project: str | None
    spec: Json  # Without secrets.
    directory: str
    attempt: int
    step: int  # The attempt goes on after it.


@dataclass(frozen=True)
class MetricsPoint:
    """The metrics of a step, or of an evaluation."""

    step: int
    metrics: dict[str, float]
    time: float

    @property
    def is_evaluation(self) -> bool:
        return any(name.startswith("eval/") for name in self.metrics)


class Monitor(Protocol):
    """One destination for metrics. Its process is replaced after any error, so a method may raise or hang."""

    def send(self, points: list[MetricsPoint]) -> None:
        """Logs the points. A new process is sent the whole history again, and must skip what has arrived before."""

    def close(self, outcome: Outcome) -> None: ...
