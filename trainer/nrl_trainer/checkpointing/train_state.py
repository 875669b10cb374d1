"""How far a run has come. With the train workers' tensors, that is all that a checkpoint needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Literal

from nrl_api.schema.base import Json
from nrl_api.storage.records import CheckpointManifest
from nrl_trainer.backends.protocol import CheckpointContents

# Where the reference model's weights come from: the model's own files, or the checkpoint.
ReferenceSource = Literal["pretrained", "stored"]


@dataclass(frozen=True)
class TrainState:
    """The driver's part of a checkpoint. Its fields are stored under these names, as those of `CheckpointManifest`."""

    step: int = 0  # Finished steps, which is also the version of the trainer's weights.
    cursor: int = 0  # Rows of the training data that have been used.
    expert_cursor: int = 0
    updates: int = 0  # The policy's optimizer steps.
    critic_updates: int | None = None
    reference: ReferenceSource | None = "pretrained"
    trained_seconds: float = 0.0
    curriculum: Json | None = None  # The state of `CurriculumOrder`.
    passed_over: list[int] | None = None  # That of `PositionOrder`.

    @classmethod
    def from_manifest(cls, manifest: CheckpointManifest) -> "TrainState":
        return cls(**{field.name: getattr(manifest, field.name) for field in fields(cls)})

    @classmethod
    def from_metrics(cls, rows: Sequence[Mapping[str, float]]) -> "TrainState":
        """Returns the state of a run in the mode `generate`, which has no checkpoints."""
        trained_seconds = sum(row["stepSeconds"] for row in rows)
        return cls(step=int(rows[-1]["step"]), cursor=int(rows[-1]["rows"]), trained_seconds=trained_seconds)

    @property
    def contents(self) -> CheckpointContents:
        """The tensors that a checkpoint of this state has besides the policy's weights."""
        return CheckpointContents(self.updates, self.critic_updates, self.reference == "stored")

    def with_updates(self, policy_updates: int, critic_updates: int | None) -> "TrainState":
        """Returns the state after so many more optimizer steps."""
        state = replace(self, updates=self.updates + policy_updates)
        if critic_updates is None:
            return state
        return replace(state, critic_updates=(self.critic_updates or 0) + critic_updates)
