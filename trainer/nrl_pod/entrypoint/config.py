"""What the runner of a user's program is told."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from nrl_pod.node_agent.roles import WorkerRole

# Files beside the plan.
INTERIM_CONFIG = "interim-plan.json"  # It is there before the runner starts, and says what to do if no plan comes.
MISSING_CHECKPOINTS = "missing-checkpoints.json"  # The runner's list of those that it was given and did not find.
UNSAVED_STEPS = "unsaved-steps"  # It is there while a framework has finished steps that are in no checkpoint.


@dataclass(frozen=True)
class RunnerConfig:
    command: list[str]
    environment: dict[str, str]
    roles: list[WorkerRole]
    door: str
    events: str
    stop: str
    pulse: str
    progress: str
    project: str | None
    libraries: list[str]
    packages: list[str]
    grace_seconds: int
    stall_seconds: int
    start_seconds: int
    local: bool
    first_step: int = 0  # That of the checkpoint that it is to resume from.
    checkpoints: list[str] = field(default_factory=list)  # Newest first.
    shared_volumes: list[str] = field(default_factory=list)  # Folders with the same files in every pod.
    checkpoint_folder: str | None = None  # That of a framework which saves when it chooses, and not on SIGTERM.
    refusal: str | None = None  # The event to send instead of running.

    def dumps(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def load(cls, file: Path) -> "RunnerConfig":
        fields = json.loads(file.read_bytes())
        return cls(**fields | {"roles": [WorkerRole(**role) for role in fields["roles"]]})
