"""What the driver and an episode worker tell each other."""

import traceback
from dataclasses import dataclass, field
from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_trainer.actors.calls import Handle
from nrl_trainer.experience import Episode, Prompt
from nrl_trainer.infrastructure import InfrastructureFault
from nrl_trainer.samples import Completion, Request, SamplingFilter


@dataclass(frozen=True)
class EpisodeTask:
    """An episode to run."""

    prompt: Prompt
    workflow_field: str  # Its key in `Spec.workflows`.
    seed: tuple[object, ...]
    group: int  # The `Request.group` of its turns, which the episodes of one prompt share.
    temperature: float | None
    max_new_tokens: int
    eval_filter: SamplingFilter | None


@dataclass(frozen=True)
class EpisodeError:
    """Why a try failed, as text, since a user's exception may not survive pickling and its traceback never does."""

    type_name: str
    message: str
    traceback: str
    is_user_error: bool
    is_infrastructure_fault: bool

    @classmethod
    def of(cls, error: BaseException) -> "EpisodeError":
        text = "".join(traceback.format_exception(error)).rstrip()
        is_fault = isinstance(error, InfrastructureFault)
        return cls(type(error).__name__, one_line(str(error)), text, isinstance(error, UserError), is_fault)

    @property
    def summary(self) -> str:
        return f"{self.type_name}: {self.message}"


@dataclass(frozen=True)
class EpisodeResult:
    """How an episode has ended."""

    episode: Episode | None  # None if it is left out.
    errors: list[EpisodeError]  # One for each try that used up a retry, or that was the last.
    faults: list[str]  # For each time that it was replayed, what had been lost.


@dataclass
class WorkerOrders:
    """What a worker is to do next. Episodes go by ids that the driver gives them."""

    tasks: dict[int, EpisodeTask] = field(default_factory=dict)
    completions: dict[int, Completion] = field(default_factory=dict)  # Only in lockstep.
    engines: list[Handle[Any]] | None = None  # All that it may call from now on, if they have changed.
    engine_of_group: dict[int, Handle[Any]] = field(default_factory=dict)  # For the new tasks.

    def __bool__(self) -> bool:
        return bool(self.tasks or self.completions) or self.engines is not None


@dataclass
class WorkerReport:
    """What has happened in a worker since its last report."""

    results: dict[int, EpisodeResult] = field(default_factory=dict)
    requests: dict[int, Request] = field(default_factory=dict)  # Only in lockstep.
    without_sandbox: frozenset[int] = frozenset()  # The episodes that wait for one at this moment.
    has_lost_engine: bool = False  # If so, it must be told again which engines there are.
    is_running_workflows: bool = False  # That counts as progress, since the user's code has a time-out of its own.
