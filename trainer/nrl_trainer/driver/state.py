"""How far a run has come. With the ranks' state, that is all that a checkpoint needs."""

from dataclasses import dataclass, fields
from typing import Literal

from nrl_api.storage.records import CheckpointManifest
from nrl_trainer.backends.protocol import CheckpointContents


@dataclass
class TrainState:
    """Its fields are a manifest's."""

    step: int = 0  # Finished steps, which is also the version of the trainer's weights.
    cursor: int = 0
    expert_cursor: int = 0
    updates: int = 0
    critic_updates: int | None = None
    reference: Literal["pretrained", "stored"] | None = "pretrained"
    trained_seconds: float = 0.0

    @classmethod
    def of(cls, manifest: CheckpointManifest) -> "TrainState":
        return cls(**{field.name: getattr(manifest, field.name) for field in fields(cls)})

    @property
    def contents(self) -> CheckpointContents:
        return CheckpointContents(self.updates, self.critic_updates, self.reference == "stored")
