"""Not Ray: the few calls that the trainer makes of it, for one machine. Each actor is a child process.

Ray's wheel is too large for the bundle. Nothing is scheduled, reserved or restarted, and there is no object store.
"""

import os
from collections.abc import Sequence
from concurrent import futures
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import cloudpickle as cloudpickle  # type: ignore[import-untyped]

from . import exceptions as exceptions
from . import util as util
from .handles import GPUS_VARIABLE, ActorHandle, ObjectRef

_NODE = "this-machine"


class _Cluster:
    def __init__(self) -> None:
        self.resources: dict[str, float] = {}
        self.variables: dict[str, str] = {}
        self.actors: list[ActorHandle] = []


_cluster = _Cluster()


@dataclass(frozen=True)
class _ActorClass:
    kind: type
    variables: dict[str, str]

    def options(
        self, *, num_cpus: int, num_gpus: int, scheduling_strategy: Any, runtime_env: dict[str, Any] | None
    ) -> "_ActorClass":
        """The bundles of a placement group take the machine's GPUs in order."""
        variables = dict(runtime_env["env_vars"]) if runtime_env else {}
        if num_gpus:
            first = scheduling_strategy.bundle_index * num_gpus
            gpus = ",".join(_visible_gpus()[first : first + num_gpus])
            variables |= {GPUS_VARIABLE: gpus, "CUDA_VISIBLE_DEVICES": gpus}
        return _ActorClass(self.kind, variables)

    def remote(self) -> ActorHandle:
        actor = ActorHandle(self.kind, _cluster.variables | self.variables)
        _cluster.actors.append(actor)
        return actor


def init(
    address: str, *, num_gpus: int, resources: dict[str, float], runtime_env: dict[str, Any] | None = None, **_: object
) -> None:
    """The other options tune services that are not here."""
    if address != "local":
        raise ValueError(f"the stand-in for Ray cannot join the cluster at {address}; it only runs locally")
    cores = int(os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0)))
    _cluster.resources = {"CPU": cores, "GPU": num_gpus} | resources
    _cluster.variables = runtime_env["env_vars"] if runtime_env else {}


def shutdown() -> None:
    while _cluster.actors:
        _cluster.actors.pop().close()


def remote(kind: type) -> _ActorClass:
    return _ActorClass(kind, {})


def kill(actor: ActorHandle) -> None:
    actor.kill()


def put(value: object) -> ObjectRef:
    reference = ObjectRef()
    reference.set_result(value)
    return reference


def get(references: ObjectRef | Sequence[ObjectRef]) -> Any:
    if isinstance(references, futures.Future):
        return references.result()
    return [reference.result() for reference in references]


def wait(
    references: Sequence[ObjectRef], *, num_returns: int = 1, timeout: float | None = None
) -> tuple[list[ObjectRef], list[ObjectRef]]:
    ready = []
    try:
        for reference in futures.as_completed(references, timeout):
            ready.append(reference)
            if len(ready) == num_returns:
                break
    except TimeoutError:
        pass  # Ray returns those that are ready.
    return ready, [reference for reference in references if reference not in ready]


def nodes() -> list[dict[str, Any]]:
    address = util.get_node_ip_address()
    return [{"NodeID": _NODE, "Alive": True, "NodeManagerAddress": address, "Resources": _cluster.resources}]


def get_runtime_context() -> SimpleNamespace:
    return SimpleNamespace(get_node_id=lambda: _NODE)


def get_gpu_ids() -> list[str]:
    gpus = os.environ.get(GPUS_VARIABLE)
    return gpus.split(",") if gpus else []


def _visible_gpus() -> list[str]:
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return chosen.split(",") if chosen else [str(index) for index in range(int(_cluster.resources["GPU"]))]
