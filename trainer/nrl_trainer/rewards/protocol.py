"""What every kind of reward takes and gives."""

import math
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from nrl_api.errors import one_line
from nrl_trainer.experience import Messages
from nrl_trainer.rewards.auxiliary_client import AuxiliaryTransport


@dataclass(frozen=True)
class TrainerState:
    """Where the run stands, under the names of transformers' class of this name."""

    global_step: int = 0  # The steps that are done.
    max_steps: int = 0
    epoch: float = 0.0


@dataclass(frozen=True)
class RewardInput:
    """An episode, as rewards see it."""

    group: int  # Its prompt's place in the batch.
    seed: int
    source: str  # The path of its data set.
    prompt: str | Messages
    columns: dict[str, Any]
    text: str
    messages: Messages | None
    tokens: list[int]  # The model's own.
    truncated: bool
    starts_in_thinking: bool
    trainer_state: TrainerState

    @property
    def answer(self) -> Any:
        if (answer := self.columns.get("answer")) in (None, ""):
            raise ValueError("the row has no answer")
        return answer


@dataclass(frozen=True)
class Score:
    value: float
    extras: dict[str, float] = field(default_factory=dict)  # For curves only.
    logged: dict[str, Any] = field(default_factory=dict)  # By `log_extra`.

    def __post_init__(self) -> None:
        if not math.isfinite(self.value):
            raise ValueError(f"it returned {self.value}")


class RemoteRewardError(Exception):
    """Holds the traceback as text."""


@dataclass(frozen=True)
class RewardFailure:
    summary: str
    error: Exception

    @classmethod
    def of(cls, error: Exception) -> "RewardFailure":
        return cls(one_line(f"{type(error).__name__}: {error}"), error)

    def __reduce__(self) -> tuple[Any, ...]:
        """A user's exception may not survive pickling, and its traceback never does."""
        return RewardFailure, (self.summary, RemoteRewardError("\n" + "".join(traceback.format_exception(self.error))))


RewardOutcome = Score | RewardFailure | None  # None is TRL's way to say that a reward does not apply to a reply.
AuxiliaryTransports = Mapping[str, AuxiliaryTransport]


class RewardFn(Protocol):
    def problems(self, columns: Sequence[str], field: str) -> list[str]:
        """With the data set `field`, which has `columns`. Each follows the reward's name."""

    def __call__(self, entries: Sequence[RewardInput], models: AuxiliaryTransports) -> list[RewardOutcome]: ...


def missing_answers_hint(columns: Sequence[str], field: str) -> str:
    return f"name its column in spec.data.{field}.columns.answer, one of {', '.join(columns)}"
