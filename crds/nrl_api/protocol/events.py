"""The events that the trainer sends to its watcher, and the summary that they add up to."""

from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, TypeAdapter

from nrl_api.causes import Cause
from nrl_api.protocol.progress import first_and_latest
from nrl_api.protocol.sandbox_pods import SandboxDemand
from nrl_api.schema.base import Record
from nrl_api.status import (
    MAX_CHECKPOINTS,
    BestEvaluation,
    Checkpoint,
    Evaluated,
    MemoryAdjustment,
    MemoryEstimate,
    Outcome,
    Pause,
    Progress,
    SaveAnswer,
    WarningType,
)

if TYPE_CHECKING:  # It imports the spec, which a reader of events need not load.
    from nrl_api.redaction.masking import Mask

Activity = Literal["Training", "Generating", "Evaluating"]


class StatusMessage(Record):
    """Says what the attempt is doing. `running` tells that a user's program has begun."""

    kind: Literal["doing"] = "doing"
    message: str
    running: bool = False


class ProgressUpdate(Record):
    """Says how far the attempt has come. It is sent when training begins, and after each step."""

    kind: Literal["advanced"] = "advanced"
    progress: Progress
    activity: Activity = "Training"

    @property
    def message(self) -> str:
        step = self.progress.step
        total = self.progress.total_steps
        if self.activity == "Evaluating":
            return f"Evaluating the weights of step {step}" if step else "Evaluating the model"
        steps = f"{step} of {total}" if total else str(step)
        return f"{self.activity}: {steps} steps done"


class CheckpointsUpdate(Record):
    """Lists all complete checkpoints, newest first."""

    kind: Literal["saved"] = "saved"
    checkpoints: list[Checkpoint]


class EvaluationsUpdate(Record):
    """Lists the evaluations so far, oldest first."""

    kind: Literal["measured"] = "measured"
    evaluations: list[Evaluated]
    best: BestEvaluation | None = None  # Of all, and not only of those that are listed.


class SaveAnswered(Record):
    """Responds to a request for a checkpoint."""

    kind: Literal["answered"] = "answered"
    answer: SaveAnswer


class WarningRaised(Record):
    """Raises a warning condition, or clears it if the message is empty."""

    kind: Literal["warned"] = "warned"
    concern: WarningType
    message: str = ""


class PausesUpdate(Record):
    """Lists all processes that are paused just now."""

    kind: Literal["paused"] = "paused"
    pauses: list[Pause]


class CommitPinned(Record):
    """Names the commit of `spec.code.git` that the run uses from now on."""

    kind: Literal["pinned"] = "pinned"
    commit: str


class MemoryEstimated(Record):
    """Gives the preflight's estimate of what each role's pods need."""

    kind: Literal["estimated"] = "estimated"
    memory: MemoryEstimate
    disk: MemoryEstimate | None = None  # What each role's pods download, where they share no cache.


class AdjustmentsUpdate(Record):
    """Lists the settings that the run has changed to save GPU memory."""

    kind: Literal["adjusted"] = "adjusted"
    adjustments: list[MemoryAdjustment]


class DownloadProgress(Record):
    """Says that bytes from the hub have arrived in one of the attempt's pods."""

    kind: Literal["downloaded"] = "downloaded"
    at: datetime
    message: str


class AttemptEnded(Record):
    """Gives the attempt's result. It is the last event."""

    kind: Literal["ended"] = "ended"
    outcome: Outcome
    message: str
    cause: Cause | None = None
    address: str | None = None  # The IP address of the pod where it happened.
    last_lines: list[str] = Field(default_factory=list)
    problems: list[str] = Field(default_factory=list)  # What the checks found wrong.
    signature: str | None = None
    is_adjusted: bool = False  # Whether the next attempt has other settings for this failure, and so is free.

    def masked(self, mask: "Mask") -> "AttemptEnded":
        """Returns a copy with the secrets blanked out of its prose."""
        changes = {
            "message": mask.text(self.message),
            "last_lines": [mask.text(line) for line in self.last_lines],
            "problems": [mask.text(problem) for problem in self.problems],
        }
        return self.model_copy(update=changes)


Event = (
    StatusMessage
    | ProgressUpdate
    | CheckpointsUpdate
    | EvaluationsUpdate
    | SaveAnswered
    | WarningRaised
    | PausesUpdate
    | CommitPinned
    | MemoryEstimated
    | AdjustmentsUpdate
    | DownloadProgress
    | AttemptEnded
)
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="kind")])


class LongPollResult(Record):
    """The reporter's response to a request that waits for the summary to change."""

    mark: str = Field(pattern="^[0-9a-f]{1,64}$")  # It changes when the summary does.
    over: bool  # Whether the driver has ended, or is about to.


class AttemptSummary(Record):
    """The state of an attempt, as its events so far describe it."""

    message: str | None = None
    progress: Progress | None = None
    checkpoints: list[Checkpoint] | None = None
    evaluations: list[Evaluated] | None = None
    best_evaluation: BestEvaluation | None = None
    save_answer: SaveAnswer | None = None
    concerns: dict[str, str] = Field(default_factory=dict)
    paused: list[Pause] = Field(default_factory=list)
    commit: str | None = None
    memory_estimate: MemoryEstimate | None = None
    disk_estimate: MemoryEstimate | None = None
    memory_adjustments: list[MemoryAdjustment] | None = None
    downloaded_at: datetime | None = None  # When bytes from the hub last arrived.
    running: bool = False  # Whether a user's program has begun. It need not report progress.
    ended: AttemptEnded | None = None
    tail: list[str] = Field(default_factory=list)
    silent_seconds: int = 0
    sandbox_demand: SandboxDemand | None = None
    roster_mark: str | None = None  # Of the last `SandboxRoster` that has arrived.

    def masked(self, mask: "Mask") -> "AttemptSummary":
        """Returns a copy with the secrets blanked out of its prose. Paths stay, even if a Secret names the bucket."""
        save_answer = self.save_answer
        if save_answer and save_answer.error:
            save_answer = save_answer.model_copy(update={"error": mask.text(save_answer.error)})
        paused = [
            pause.model_copy(update={"exception": mask.text(pause.exception)}) if pause.exception else pause
            for pause in self.paused
        ]
        changes = {
            "message": self.message and mask.text(self.message),
            "concerns": {warning_type: mask.text(message) for warning_type, message in self.concerns.items()},
            "paused": paused,
            "save_answer": save_answer,
            "ended": self.ended and self.ended.masked(mask),
        }
        return self.model_copy(update=changes)

    def after(self, event: Event) -> "AttemptSummary":
        """Returns the summary with one more event applied."""
        match event:
            case StatusMessage():
                return self.model_copy(update={"message": event.message, "running": event.running})
            case ProgressUpdate(progress=progress):
                return self.model_copy(update={"progress": progress, "message": event.message})
            case CheckpointsUpdate():
                return self.model_copy(update={"checkpoints": event.checkpoints[:MAX_CHECKPOINTS]})
            case EvaluationsUpdate():
                listed = first_and_latest(event.evaluations)
                return self.model_copy(update={"evaluations": listed, "best_evaluation": event.best})
            case SaveAnswered():
                return self.model_copy(update={"save_answer": event.answer})
            case WarningRaised():
                return self.model_copy(update={"concerns": self.concerns | {event.concern: event.message}})
            case PausesUpdate():
                return self.model_copy(update={"paused": event.pauses})
            case CommitPinned():
                return self.model_copy(update={"commit": event.commit})
            case MemoryEstimated():
                return self.model_copy(update={"memory_estimate": event.memory, "disk_estimate": event.disk})
            case AdjustmentsUpdate():
                return self.model_copy(update={"memory_adjustments": event.adjustments})
            case DownloadProgress():
                # An engine that joins a run may download while the others train.
                message = self.message if self.progress else event.message
                return self.model_copy(update={"downloaded_at": event.at, "message": message})
            case AttemptEnded():
                return self.model_copy(update={"ended": event, "message": event.message})
