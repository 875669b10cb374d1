"""The config that the reporter writes for the runner of a user's program."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from nrl_pod.node_agent.roles import WorkerRole

# The names of files beside the config.
INTERIM_CONFIG = "interim-plan.json"  # It is there before the runner starts, for use until the config comes.
MISSING_CHECKPOINTS = "missing-checkpoints.json"  # The runner lists here those that it did not find.
UNSAVED_STEPS = "unsaved-steps"  # It is there while a framework has finished steps that are in no checkpoint.


@dataclass(frozen=True)
class RunnerConfig:
    """All that the runner needs to know, in a form that it can read without pydantic."""

    command: list[str]
    environment: dict[str, str]
    roles: list[WorkerRole]
    pod_folder: str
    events: str  # The channel's file of events.
    stop: str  # The channel's file that requests a stop.
    pulse: str  # The channel's heartbeat file.
    progress: str  # The file to which the program reports its steps.
    project: str | None
    libraries: list[str]
    packages: list[str]
    grace_seconds: int
    stall_seconds: int
    start_seconds: int
    local: bool
    first_step: int = 0  # The step of the checkpoint that the program is to resume from.
    checkpoints: list[str] = field(default_factory=list)  # Newest first.
    shared_volumes: list[str] = field(default_factory=list)  # Folders with the same files in every pod.
    checkpoint_folder: str | None = None  # Set for a framework that saves when it chooses, and not on SIGTERM.
    refusal: str | None = None  # The event to send instead of running.

    def dumps(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def load(cls, file: Path) -> "RunnerConfig":
        fields = json.loads(file.read_bytes())
        return cls(**fields | {"roles": [WorkerRole(**role) for role in fields["roles"]]})
