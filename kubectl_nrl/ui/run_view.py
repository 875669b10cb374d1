"""A run as the pages see it, whether it is on a cluster or in a folder."""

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
    key: str  # NAMESPACE/NAME, or an absolute path.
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
    def at_rest(self) -> bool:
        return self.phase in INACTIVE_PHASES

    @property
    def version(self) -> Hashable:
        """Changes when its files have, the log aside."""
        status = self.status
        steps = [each.step for each in (status.progress, *status.evaluations[-1:], *status.checkpoints) if each]
        return self.phase, *(each.number for each in status.attempts[-1:]), *steps

    @property
    def saves_on_request(self) -> bool:
        trains = "entrypoint" not in self.spec and self.spec.get("mode") not in ("evaluate", "generate")
        return trains and self.phase is Phase.RUNNING

    @property
    @abstractmethod
    def has_files(self) -> bool: ...

    @abstractmethod
    def ask(self, question: Query[ResponseT]) -> ResponseT: ...

    @abstractmethod
    def actions(self) -> dict[RunAction, Callable[[], object]]:
        """Those that make sense just now."""
