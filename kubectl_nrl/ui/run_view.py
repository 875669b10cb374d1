"""The interface through which the pages see a run, whether it is on a cluster or in a folder."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from nrl_api.names import INACTIVE_PHASES
from nrl_api.schema.base import Json
from nrl_api.status import Phase, Status
from nrl_operator.transfer.queries import Query, ResponseT

RunAction = Literal["Stop", "Resume", "Checkpoint"]


@dataclass(frozen=True)
class RunView(ABC):
    """A snapshot of a run's spec and status, with the means to read its files and to act on it."""

    key: str  # NAMESPACE/NAME, or the absolute path of a run directory.
    metadata: Json
    spec: Json
    status: Status
    created_at: datetime | None

    @property
    def name(self) -> str:
        return str(self.metadata["name"])

    @property
    def phase(self) -> Phase | None:
        return self.status.phase

    @property
    def is_inactive(self) -> bool:
        """Whether it has ended or is suspended."""
        return self.phase in INACTIVE_PHASES

    @property
    def version(self) -> Hashable:
        """A cache version that changes when the run's files have, the log aside."""
        status = self.status
        attempt = status.attempts[-1].number if status.attempts else None
        step = status.progress.step if status.progress else None
        evaluated_step = status.evaluations[-1].step if status.evaluations else None
        checkpoint_steps = tuple(checkpoint.step for checkpoint in status.checkpoints)
        return self.phase, attempt, step, evaluated_step, checkpoint_steps

    @property
    def can_checkpoint(self) -> bool:
        """Whether it would save a checkpoint on request, which only our own trainer does, while it trains."""
        trains = "entrypoint" not in self.spec and self.spec.get("mode") not in ("evaluate", "generate")
        return trains and self.phase is Phase.RUNNING

    @property
    def waiting_message(self) -> str:
        """What a page says until a query has its response."""
        return "Reading the run's storage…" if self.has_files else "The run has not begun yet."

    @property
    @abstractmethod
    def has_files(self) -> bool:
        """Whether its run directory can be queried now."""

    @abstractmethod
    def query(self, query: Query[ResponseT]) -> ResponseT:
        """Executes a query on its run directory."""

    @abstractmethod
    def actions(self) -> dict[RunAction, Callable[[], object]]:
        """Returns the actions that make sense just now, each with the function that performs it."""


def is_local_key(key: str) -> bool:
    """Whether a run's key names a run directory on this machine."""
    return key.startswith("/")
