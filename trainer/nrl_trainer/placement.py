"""Joins or starts Ray, and reserves a place for each rank and engine."""

import logging
import os
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from typing import Any

import ray
import torch
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nrl_api.assignment import Assignment
from nrl_api.errors import UserError
from nrl_api.pods import Cluster, Workers, ray_resource

_PLACEMENT_SECONDS = 300


@dataclass(frozen=True)
class Slot:
    """A GPU, or a pod's CPUs."""

    options: dict[str, Any]
    threads: int
    gpu: bool


@contextmanager
def connected(assignment: Assignment) -> Iterator[None]:
    options = {"address": "auto"}
    if assignment.local:
        # The plugin removes the channel's folder, however the trainer ends.
        options = _local_options(assignment.spec.cluster) | {"_temp_dir": f"{assignment.channel}/ray"}
    # Ray puts the working folder first on its actors' path, where a user's file could hide a library.
    with chdir("/"):
        ray.init(logging_level=logging.WARNING, **options)
    try:
        yield
    finally:
        ray.shutdown()


def _local_options(cluster: Cluster) -> dict[str, Any]:
    if cluster.gpus and cluster.gpus > (found := torch.cuda.device_count()):
        raise UserError(
            f"spec.cluster: the run asks for {cluster.gpus} GPUs, and this machine has {found}; "
            "ask for fewer, as with --set cluster.trainer.gpus=0"
        )
    return {
        "address": "local",
        "num_gpus": cluster.gpus,
        "resources": {ray_resource(role): workers.ranks for role, workers in cluster.workers.items()},
        "include_dashboard": False,
        "object_store_memory": 2**31,
    }


def reserve(cluster: Cluster) -> tuple[list[Slot], list[Slot]]:
    """The slots of the trainer's ranks and of the engines, which are the same ones if there are no rollout pods."""
    trainer = _slots("trainer", cluster.trainer, shared=not cluster.rollout)
    return trainer, _slots("rollout", cluster.rollout, shared=False) if cluster.rollout else trainer


def _slots(role: str, workers: Workers, *, shared: bool) -> list[Slot]:
    resource = ray_resource(role)
    group = placement_group([{resource: 1} | ({"GPU": 1} if workers.gpus else {})] * workers.ranks)
    if not group.wait(_PLACEMENT_SECONDS):
        raise TimeoutError(f"the {workers.replicas} {role} pods did not all join Ray in {_PLACEMENT_SECONDS} s")
    offers = (node["Resources"] for node in ray.nodes() if node["Alive"] and resource in node["Resources"])
    threads = max(1, int(min(offer.get("CPU", 1) // offer[resource] for offer in offers)))
    share = 0.5 if shared else 1
    return [
        Slot(
            {
                "num_cpus": 0,
                "num_gpus": share if workers.gpus else 0,
                "resources": {resource: share},
                "scheduling_strategy": PlacementGroupSchedulingStrategy(group, index),
            },
            threads,
            gpu=bool(workers.gpus),
        )
        for index in range(workers.ranks)
    ]


def use_threads(count: int) -> None:
    """Ray gives an actor one thread unless it reserves cores, and a rank and an engine take turns on the same ones."""
    os.environ["OMP_NUM_THREADS"] = str(count)
    torch.set_num_threads(count)
