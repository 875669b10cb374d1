"""What the trainer tells whoever watches it, and the summary that those events add up to."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from nrl_api.base import Record
from nrl_api.status import MAX_CHECKPOINTS, Checkpoint, Outcome, Progress


class Doing(Record):
    kind: Literal["doing"] = "doing"
    message: str


class Advanced(Record):
    """Sent when training begins, and after each step."""

    kind: Literal["advanced"] = "advanced"
    progress: Progress


class Saved(Record):
    kind: Literal["saved"] = "saved"
    checkpoints: list[Checkpoint]


class Ended(Record):
    kind: Literal["ended"] = "ended"
    outcome: Outcome
    message: str


Event = Doing | Advanced | Saved | Ended
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="kind")])


class Summary(Record):
    message: str | None = None
    progress: Progress | None = None
    checkpoints: list[Checkpoint] | None = None
    outcome: Outcome | None = None
    tail: list[str] = Field(default_factory=list)

    def after(self, event: Event) -> "Summary":
        match event:
            case Doing():
                return self.model_copy(update={"message": event.message})
            case Advanced(progress=progress):
                message = f"Training: {progress.step} of {progress.total_steps} steps done"
                return self.model_copy(update={"progress": progress, "message": message})
            case Saved():
                return self.model_copy(update={"checkpoints": event.checkpoints[:MAX_CHECKPOINTS]})
            case Ended():
                return self.model_copy(update={"outcome": event.outcome, "message": event.message})
