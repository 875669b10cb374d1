"""What every kind of reward takes and returns."""

import math
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from nrl_api.errors import one_line
from nrl_trainer.experience import Messages
from nrl_trainer.rewards.auxiliary_client import AuxiliaryTransport
from nrl_trainer.sandboxes.protocol import SandboxPool


@dataclass(frozen=True)
class TrlTrainerState:
    """The run's progress as TRL's reward functions expect it, with the fields of transformers' class of this name."""

    global_step: int = 0  # The steps that are done.
    max_steps: int = 0
    epoch: float = 0.0


@dataclass(frozen=True)
class RewardInput:
    """One episode with its prompt, as rewards see it."""

    group: int  # The index of its prompt in the batch.
    seed: int
    source: str  # The path of its data set.
    prompt: str | Messages
    columns: dict[str, Any]
    text: str
    messages: Messages | None
    tokens: Sequence[int]  # Only those that the model generated.
    token_limit: int  # The most that the episode could have had.
    truncated: bool
    starts_in_thinking: bool
    trainer_state: TrlTrainerState

    @property
    def answer(self) -> Any:
        answer = self.columns.get("answer")
        if answer in (None, ""):
            raise ValueError("the row has no answer")
        return answer


@dataclass(frozen=True)
class Score:
    """What one reward gave one completion, before the reward's weight."""

    value: float
    metrics: dict[str, float] = field(default_factory=dict)  # Reported, but no part of the reward.
    logged: dict[str, Any] = field(default_factory=dict)  # By `log_extra`.

    def __post_init__(self) -> None:
        if not math.isfinite(self.value):
            raise ValueError(f"it returned {self.value}")


class RemoteRewardError(Exception):
    """Stands for an error in a reward pod, and holds its traceback as text."""


@dataclass(frozen=True)
class RewardFailure:
    """The error that a reward raised on a completion."""

    summary: str
    error: Exception

    @classmethod
    def of(cls, error: Exception) -> "RewardFailure":
        return cls(one_line(f"{type(error).__name__}: {error}"), error)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the error as text: a user's exception may not survive pickling, and its traceback never does."""
        traceback_text = "".join(traceback.format_exception(self.error))
        return RewardFailure, (self.summary, RemoteRewardError(f"\n{traceback_text}"))


RewardOutcome = Score | RewardFailure | None  # None is TRL's way to say that a reward does not apply to a completion.
AuxiliaryTransports = Mapping[str, AuxiliaryTransport]  # By the name of each auxiliary model.


@dataclass
class RewardResources:
    """What the rewards of one job may use, and how often that failed them."""

    models: AuxiliaryTransports
    sandboxes: SandboxPool | None
    replays: int = 0  # Completions that were scored again, because a sandbox or a service was lost.


class RewardFn(Protocol):
    """One entry of a list of rewards, loaded."""

    def problems(self, columns: Sequence[str], field: str) -> list[str]:
        """Returns why it cannot score the data set `field`, which has `columns`. Each text follows its name."""

    def __call__(self, inputs: Sequence[RewardInput], resources: RewardResources) -> list[RewardOutcome]:
        """Returns an outcome for each input, in order."""


def missing_answers_hint(columns: Sequence[str], field: str) -> str:
    return f"name its column in spec.data.{field}.columns.answer, one of {', '.join(columns)}"
