"""What the runner of a user's program is told."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from nrl_api.names import ray_resource


@dataclass(frozen=True)
class Role:
    name: str
    resource: str  # Ray's, which its pods offer.
    replicas: int
    gpus: int


def roles_of(workers: Mapping[str, Any]) -> list[Role]:
    """From `spec.cluster.workers`."""
    return [Role(name, ray_resource(name), each.replicas, each.gpus) for name, each in workers.items()]


@dataclass(frozen=True)
class Plan:
    command: list[str]
    environment: dict[str, str]
    roles: list[Role]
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
    local: bool
    first_step: int  # That of the checkpoint that it is to resume from.
    refusal: str | None = None  # The event to send instead of running.

    def dumps(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def load(cls, file: Path) -> "Plan":
        fields = json.loads(file.read_bytes())
        return cls(**fields | {"roles": [Role(**role) for role in fields["roles"]]})
