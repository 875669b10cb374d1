"""Joins or starts Ray, and starts each rank and engine in its place."""

import logging
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from nrl_api.names import SEGMENT_RESOURCE, ray_resource
from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_api.spec.pods import Cluster, Workers
from nrl_trainer import debugging
from nrl_trainer.actors.calls import gather

_variables: dict[str, str] = {}  # Of the one connection that a process can have.


@dataclass(frozen=True)
class PlacedActor:
    actor: Any
    node: str  # Ray's, which is a pod.
    gpus: list[str]
    threads: int
    bundle: Any


@dataclass(frozen=True)
class Slot:
    """Room for one engine."""

    node: str
    address: str
    index: int
    gpus: int
    threads: int


@contextmanager
def connected(assignment: TrainingJobConfig, variables: dict[str, str]) -> Iterator[None]:
    """`variables` are for the ranks and the engines. Other actors start before the code that they name is there."""
    _variables.update(variables)
    options = {"address": "auto"}
    if assignment.local:
        # The plugin removes the channel's folder, however the trainer ends.
        options = _local_options(assignment.spec.cluster) | {"_temp_dir": f"{assignment.channel}/ray"}
    # Ray puts the working folder first on its actors' path, where a user's file could hide a library.
    with chdir("/"):
        environment = {"env_vars": debugging.actor_environment(), "worker_process_setup_hook": debugging.SETUP_HOOK}
        ray.init(logging_level=logging.WARNING, runtime_env=environment, **options)
    try:
        yield
    finally:
        ray.shutdown()


def _local_options(cluster: Cluster) -> dict[str, Any]:
    return {
        "address": "local",
        "num_gpus": cluster.gpus,
        "resources": {ray_resource(role): workers.ranks for role, workers in cluster.workers.items()},
        "include_dashboard": False,
        "object_store_memory": 2**31,
        "_system_config": {
            # Our actors have environments of their own, so a worker for each core would only idle.
            "enable_worker_prestart": False,
            "prestart_worker_first_driver": False,
            # No dashboard shows these, and each report holds up a rank's threads.
            "enable_metrics_collection": False,
            "task_events_report_interval_ms": 0,
        },
    }


def place(kind: type, role: str, workers: Workers, gpus_each: int) -> list[PlacedActor]:
    """Fills the role's pods with actors. Without GPUs, a pod has one.

    They come by segment and pod, so neighbours in the list, such as a tensor-parallel group, share a node or a rack.
    """
    resource = ray_resource(role)
    size = gpus_each if workers.gpus else 1
    gpus = size if workers.gpus else 0
    count = workers.ranks // size
    group = placement_group([{resource: size} | ({"GPU": gpus} if gpus else {})] * count, strategy="PACK")
    ray.get(group.ready())  # Workers may still be joining a new head. The deadline for starting bounds this.
    offers = (node["Resources"] for node in ray.nodes() if node["Alive"] and resource in node["Resources"])
    threads = max(1, int(min(offer.get("CPU", 1) * size // offer[resource] for offer in offers)))
    bundles = [PlacementGroupSchedulingStrategy(group, index) for index in range(count)]
    actors = [_start(kind, bundle, gpus) for bundle in bundles]
    found = zip(actors, gather(actor.whereabouts.remote() for actor in actors), bundles, strict=True)
    placed = [PlacedActor(actor, node, ids, threads, bundle) for actor, (node, ids), bundle in found]
    segments = {node["NodeID"]: node["Resources"].get(SEGMENT_RESOURCE, 0) for node in ray.nodes()}
    return sorted(placed, key=lambda each: (segments[each.node], each.node, [gpu.zfill(3) for gpu in each.gpus]))


def seats(role: str, workers: Workers, gpus_each: int) -> list[Slot]:
    """On the role's pods that Ray has just now."""
    resource = ray_resource(role)
    size = gpus_each if workers.gpus else 1
    found = []
    for node in ray.nodes():
        if offered := int(node["Resources"].get(resource, 0) if node["Alive"] else 0):
            threads = max(1, int(node["Resources"].get("CPU", 1)) * size // offered)
            gpus = size if workers.gpus else 0
            found += [
                Slot(node["NodeID"], node["NodeManagerAddress"], at, gpus, threads) for at in range(offered // size)
            ]
    return found


def seat(kind: type, place: Slot) -> PlacedActor:
    """Does not wait for the actor. Ray shows it its GPUs."""
    there = NodeAffinitySchedulingStrategy(place.node, soft=False)
    return PlacedActor(_start(kind, there, place.gpus), place.node, [], place.threads, there)


def beside(kind: type, ranks: list[PlacedActor], gpus_each: int) -> list[PlacedActor]:
    """Actors that share the devices of the ranks, in the same order."""
    size = gpus_each if ranks[0].gpus else 1
    return [
        replace(
            ranks[at],
            actor=_start(kind, ranks[at].bundle, gpus=0),
            gpus=[gpu for rank in ranks[at : at + size] for gpu in rank.gpus],
            threads=ranks[at].threads * size,
        )
        for at in range(0, len(ranks), size)
    ]


def _start(kind: type, bundle: Any, gpus: int) -> Any:
    environment = {"env_vars": _variables} if _variables else None
    options = {"num_cpus": 0, "num_gpus": gpus, "scheduling_strategy": bundle, "runtime_env": environment}
    return ray.remote(kind).options(**options).remote()
