"""The groups of worker pods that a run has, in a form that needs no pydantic."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nrl_api.names import ray_resource


@dataclass(frozen=True)
class WorkerRole:
    """One group of identical worker pods, such as the trainer's."""

    name: str
    resource: str  # The custom Ray resource that its pods offer.
    replicas: int
    gpus: int


def roles_of(workers: Mapping[str, Any]) -> list[WorkerRole]:
    """Returns a role for each entry of `spec.workers`."""
    return [WorkerRole(name, ray_resource(name), pods.replicas, pods.gpus) for name, pods in workers.items()]
