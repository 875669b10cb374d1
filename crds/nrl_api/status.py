"""What the operator reports. It is also all the state that the operator has."""

from datetime import datetime
from enum import StrEnum
from typing import Literal

from pydantic import Field

from nrl_api.base import Record

MAX_ATTEMPTS = 20
MAX_CHECKPOINTS = 20
MAX_TAIL_LINES = 20
LARGE_LOGPROB_GAP = 0.2  # bfloat16 alone gives about 0.03.


def large_gap_warning(gap: float) -> str:
    return (
        f"The engine's log-probs differ from the trainer's by {gap:.2f} on average, so the gradient is biased; "
        "lower rollout.maxStaleness or the learning rate, or try model.dtype: float32"
    )


class Phase(StrEnum):
    PENDING = "Pending"
    STARTING = "Starting"
    RUNNING = "Running"
    SUSPENDING = "Suspending"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"

    @property
    def ended(self) -> bool:
        return self in (Phase.SUCCEEDED, Phase.FAILED)


class Condition(Record):
    type: str = Field(
        description=f"`Complete`, `Failed`, `Suspended`, or `LogprobGapHigh`: that metric is over {LARGE_LOGPROB_GAP}."
    )
    status: Literal["True", "False"] = Field(description="Whether it holds.")
    reason: str = Field(description="Why, in one word.")
    message: str = Field(description="What was to be said when it came to hold.")
    last_transition_time: datetime = Field(description="When it last changed.")


class Progress(Record):
    step: int = Field(description="The last finished step.")
    total_steps: int = Field(description="The step at which the run ends.")
    metrics: dict[str, float] = Field(default_factory=dict, description="That step's line of `metrics.jsonl`, rounded.")
    seconds_left: int | None = Field(default=None, description="An estimate, from the last ten steps.")


class Checkpoint(Record):
    step: int = Field(description="The step that it holds.")
    path: str = Field(description="Its folder, as the run's pods see it.")


class Reader(Record):
    image: str = Field(description="The operator's image.")
    image_pull_secrets: list[str] = Field(
        default_factory=list, max_length=64, description="The Secrets needed to pull it."
    )


class Logs(Record):
    path: str = Field(description="The newest attempt's log file, as the run's pods see it.")
    tail: list[str] = Field(default_factory=list, max_length=MAX_TAIL_LINES, description="Its last lines.")
    reader: Reader | None = Field(default=None, description="What `kubectl nrl logs` starts once the pods are gone.")


class Head(Record):
    uid: str = Field(description="The pod's UID.")
    restarts: int = Field(description="Restarts of its Ray container.")


Outcome = Literal["Succeeded", "Failed", "Stopped"]


class Attempt(Record):
    number: int = Field(description="Counts from 1. Each resume is a new attempt.")
    spec_hash: str = Field(description="Identifies the spec that it runs.")
    started_at: datetime = Field(description="When it asked for pods.")
    resumed_from: int | None = Field(default=None, description="The step of the newest checkpoint at that time.")
    checked: bool = Field(default=False, description="Whether its preflight pod has passed. Only GPU runs have one.")
    head: Head | None = Field(default=None, description="The head that got the job. Another one has lost it.")
    submitted: bool = Field(default=False, description="Whether Ray has confirmed the job.")
    stop_requested_at: datetime | None = Field(default=None, description="When it was asked to stop.")
    ended_at: datetime | None = Field(default=None, description="When it ended.")
    ended_generation: int | None = Field(default=None, description="The run's generation at that time.")
    outcome: Outcome | None = Field(default=None, description="How it ended.")
    message: str | None = Field(default=None, description="Why it ended.")


class Status(Record):
    phase: Phase | None = Field(default=None, description="Where the run is in its life.")
    message: str | None = Field(default=None, description="What the run is doing or waiting for, in one line.")
    observed_generation: int | None = Field(default=None, description="The generation that this status answers.")
    conditions: list[Condition] = Field(default_factory=list, max_length=8, description="For `kubectl wait`.")
    progress: Progress | None = Field(default=None, description="How far training has come.")
    run_directory: str | None = Field(default=None, description="The run directory, as the run's pods see it.")
    checkpoints: list[Checkpoint] = Field(
        default_factory=list, max_length=MAX_CHECKPOINTS, description="Whole checkpoints, newest first."
    )
    logs: Logs | None = Field(default=None, description="The log.")
    attempts: list[Attempt] = Field(
        default_factory=list, max_length=MAX_ATTEMPTS, description="The latest attempts, oldest first."
    )
