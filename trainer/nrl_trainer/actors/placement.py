"""Connects to Ray, and starts each actor on the right pod and GPUs."""

import logging
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Generic, Protocol, TypeVar

import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from nrl_api.names import SEGMENT_RESOURCE, ray_resource
from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_api.spec.pods import Workers
from nrl_api.spec.root import Spec
from nrl_trainer import debugging
from nrl_trainer.actors.calls import Actor, Handle, gather, remote


class Locatable(Protocol):
    """An actor that can say where it is. Importing `Worker` here would bring torch into the reward pods."""

    def location(self) -> tuple[str, list[str]]: ...


AnyWorker = TypeVar("AnyWorker", bound=Locatable)
_actor_variables: dict[str, str] = {}  # Those of the one connection to Ray that a process can have.


@dataclass(frozen=True)
class PlacedActor(Generic[Actor]):
    """An actor, with the resources that it may use."""

    actor: Handle[Actor]
    node: str  # The id of its Ray node, which is a pod.
    gpus: list[str]
    threads: int
    strategy: Any  # Ray's scheduling strategy, which puts another actor in the same place.


@dataclass(frozen=True)
class Slot:
    """Room for one actor on a pod that may come and go."""

    node: str
    address: str
    index: int  # Among the pod's slots.
    gpus: int
    threads: int


@contextmanager
def connected(job_config: TrainingJobConfig, actor_variables: dict[str, str]) -> Iterator[None]:
    """Joins the run's Ray cluster, or starts a local one.

    Only actors that this module starts get `actor_variables`, which name code that earlier actors bring to the pods.
    """
    _actor_variables.update(actor_variables)
    options = {"address": "auto"}
    if job_config.local:
        # The plugin removes the channel's folder, however the trainer ends.
        options = _local_options(job_config.spec) | {"_temp_dir": f"{job_config.channel}/ray"}
    # Ray puts the working folder first on its actors' path, where a user's file could hide a library.
    with chdir("/"):
        environment = {"env_vars": debugging.actor_environment(), "worker_process_setup_hook": debugging.SETUP_HOOK}
        ray.init(logging_level=logging.WARNING, runtime_env=environment, **options)
    try:
        yield
    finally:
        ray.shutdown()


def fill_pods(worker_class: type[AnyWorker], role: str, pods: Workers, gpus_each: int) -> list[PlacedActor[AnyWorker]]:
    """Starts as many workers as the role's pods have room for. A pod without GPUs gets one.

    They come by segment and pod, so neighbours in the list, such as a tensor-parallel group, share a node or a rack.
    """
    resource = ray_resource(role)
    units_each = gpus_each if pods.gpus else 1  # A pod has a unit of its role's resource for each GPU, or just one.
    gpus = gpus_each if pods.gpus else 0
    count = pods.ranks // units_each
    bundle = {resource: units_each} | ({"GPU": gpus} if gpus else {})
    group = placement_group([bundle] * count, strategy="PACK")
    ray.get(group.ready())  # Pods may still be joining a new head. The deadline for starting bounds this.

    pod_resources = [node["Resources"] for node in ray.nodes() if node["Alive"] and resource in node["Resources"]]
    threads = max(1, int(min(offer.get("CPU", 1) * units_each // offer[resource] for offer in pod_resources)))
    strategies = [PlacementGroupSchedulingStrategy(group, index) for index in range(count)]
    actors = [_start(worker_class, strategy, gpus) for strategy in strategies]
    locations = gather(remote(actor, Locatable.location) for actor in actors)
    workers = [
        PlacedActor(actor, node, gpu_ids, threads, strategy)
        for actor, (node, gpu_ids), strategy in zip(actors, locations, strategies, strict=True)
    ]
    segments = {node["NodeID"]: node["Resources"].get(SEGMENT_RESOURCE, 0) for node in ray.nodes()}
    return sorted(
        workers, key=lambda worker: (segments[worker.node], worker.node, [gpu.zfill(3) for gpu in worker.gpus])
    )


def colocate(
    actor_class: type[Actor], workers: list[PlacedActor[AnyWorker]], gpus_each: int
) -> list[PlacedActor[Actor]]:
    """Starts actors that share the workers' devices, in the same order."""
    workers_each = gpus_each if workers[0].gpus else 1
    actors = []
    for start in range(0, len(workers), workers_each):
        first = workers[start]
        gpus = [gpu for worker in workers[start : start + workers_each] for gpu in worker.gpus]
        actor = _start(actor_class, first.strategy, gpus=0)
        actors.append(PlacedActor(actor, first.node, gpus, first.threads * workers_each, first.strategy))
    return actors


def slots(role: str, pods: Workers, gpus_each: int) -> list[Slot]:
    """Returns the slots on those of the role's pods that Ray has just now."""
    units_each = gpus_each if pods.gpus else 1
    gpus = gpus_each if pods.gpus else 0
    all_slots = []
    for node in ray.nodes():
        units = int(node["Resources"].get(ray_resource(role), 0)) if node["Alive"] else 0
        if units:
            threads = max(1, int(node["Resources"].get("CPU", 1)) * units_each // units)
            address = node["NodeManagerAddress"]
            all_slots += [Slot(node["NodeID"], address, index, gpus, threads) for index in range(units // units_each)]
    return all_slots


def process_slots(role: str, pods: Workers, *, local: bool) -> list[Slot]:
    """Returns a slot for each whole core of each of the role's pods. In a local run, a replica is one process."""
    pod_slots = slots(role, pods, gpus_each=1)
    return [
        replace(slot, index=slot.index + core)
        for slot in pod_slots
        for core in range(processes_per_pod(pods, local=local))
    ]


def processes_per_pod(pods: Workers, *, local: bool) -> int:
    return 1 if local else max(1, int(pods.cores))


def start_in_slot(actor_class: type[Actor], slot: Slot) -> PlacedActor[Actor]:
    """Starts an actor without waiting for it. Ray chooses its GPUs, and shows it only those."""
    strategy = NodeAffinitySchedulingStrategy(slot.node, soft=False)
    return PlacedActor(_start(actor_class, strategy, slot.gpus), slot.node, [], slot.threads, strategy)


def _start(actor_class: type[Actor], strategy: Any, gpus: int) -> Handle[Actor]:
    environment = {"env_vars": _actor_variables} if _actor_variables else None
    options = {"num_cpus": 0, "num_gpus": gpus, "scheduling_strategy": strategy, "runtime_env": environment}
    actor: Handle[Actor] = ray.remote(actor_class).options(**options).remote()
    return actor


def _local_options(spec: Spec) -> dict[str, Any]:
    return {
        "address": "local",
        "num_gpus": spec.cluster.gpus,
        "resources": {ray_resource(role): pods.ranks for role, pods in spec.workers.items()},
        "include_dashboard": False,
        "object_store_memory": 2**31,
        "_system_config": {
            # Our actors have environments of their own, so a worker for each core would only idle.
            "enable_worker_prestart": False,
            "prestart_worker_first_driver": False,
            # No dashboard shows these, and each report holds up a worker's threads.
            "enable_metrics_collection": False,
            "task_events_report_interval_ms": 0,
        },
    }
