"""The driver's view of the worker pods, through a node agent in each. A local run has none.

    driver ── NodeAgentGroup ── NodeHandle ──Ray──▶ NodeAgent, in each worker pod

The group finds new pods, and learns of terminating ones, whenever `poll_termination` is called. Several threads call
it, so what it changes is guarded by one lock.
"""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nrl_api.names import NEEDED_ROLES
from nrl_pod.debugger.markers import Pause
from nrl_pod.node_agent import code_archive
from nrl_pod.node_agent.agent import NodeAgent, PodHealth
from nrl_pod.node_agent.roles import WorkerRole

_RESPONSE_SECONDS = 10
_DISCOVERY_SECONDS = 1


@dataclass
class NodeHandle:
    """One worker pod: its node agent, the calls to it that are in flight, and what it last reported."""

    role: str
    address: str
    agent: Any
    leaving_ref: Any
    delivery_ref: Any  # It is None once the code has arrived.
    leaving: bool = False
    lost: bool = False
    pauses: list[Pause] = field(default_factory=list)
    pauses_ref: Any = None


class NodeAgentGroup:
    """Starts a node agent in each worker pod of the given roles, also in one that joins later."""

    def __init__(
        self,
        pod_folder: Path,
        roles: Sequence[WorkerRole],
        packed_code: IO[bytes] | None = None,
        mark: str | None = None,
    ) -> None:
        """`packed_code` is the code archive that each pod gets. `mark` identifies an entrypoint's processes."""
        self._mark = mark
        self._pod_folder = pod_folder
        self._roles = roles
        self._packed_code = packed_code
        self._code_chunks: list[Any] = []
        self._handles: dict[str, NodeHandle] = {}  # By Ray's node id.
        self._lock = threading.Lock()
        self._discovered_at = -float("inf")

    def poll_termination(self) -> bool:
        """Returns whether a pod that the attempt cannot do without is terminating. It never waits."""
        with self._lock:
            if self._roles and time.monotonic() - self._discovered_at > _DISCOVERY_SECONDS:
                self._discover_nodes()
            self._update_leaving()
            for node, handle in self._handles.items():
                if handle.role in ("rewards", "episodes") and handle.leaving and not handle.lost:
                    self.release(node)  # Other pods redo what it has begun.
            return any(handle.leaving and handle.role in NEEDED_ROLES for handle in self._handles.values())

    def has_code(self, node: str | None = None) -> bool:
        """Whether the code has reached that pod, or else all pods, of which the trainer's must all be there."""
        if not self._packed_code:
            return True
        self.poll_termination()
        with self._lock:
            self._update_deliveries()
            delivered = {
                node_id: not handle.delivery_ref for node_id, handle in self._handles.items() if not handle.lost
            }
        if node:
            return delivered.get(node, False)
        trainer_pods = sum(role.replicas for role in self._roles if role.name == "trainer")
        return all(delivered.values()) and len(self.nodes("trainer") & delivered.keys()) >= trainer_pods

    def nodes(self, role: str) -> set[str]:
        """Returns the Ray node ids of the role's pods, lost ones included."""
        return {node for node, handle in list(self._handles.items()) if handle.role == role}

    def is_leaving(self, node: str) -> bool:
        return node in self._handles and self._handles[node].leaving

    def leaving_nodes(self) -> list[str]:
        """Returns the terminating pods that have not been released yet."""
        with self._lock:
            return [node for node, handle in self._handles.items() if handle.leaving and not handle.lost]

    def release(self, node: str) -> None:
        """Lets the pod terminate, by ending the agent that holds its preStop lock."""
        self._handles[node].lost = True
        ray.kill(self._handles[node].agent)

    def stacks(self) -> str:
        """Returns the Python stacks of the processes in all worker pods."""
        return "".join(
            f"==> The {handle.role} pod at {handle.address} did not answer\n\n" if text is None else text
            for handle, text in _call_all("stacks", self._live_handles())
        )

    def end_processes(self) -> None:
        """Ends what the program's tasks and actors have started in the worker pods."""
        self.poll_termination()
        _call_all("end_processes", self._live_handles())

    def pauses(self) -> list[tuple[str, Pause]]:
        """Returns the paused processes, each with its pod's address, as the pods last reported. It never waits."""
        handles = self._live_handles()
        for handle in handles:
            if handle.pauses_ref and not _is_ready(handle.pauses_ref):
                continue
            try:
                handle.pauses = ray.get(handle.pauses_ref) if handle.pauses_ref else []
            except RayError:
                handle.pauses = []
            handle.pauses_ref = handle.agent.pauses.remote()
        return [(handle.address, pause) for handle in handles for pause in handle.pauses]

    def release_pauses(self) -> None:
        """Lets all paused processes go on."""
        for handle in self._live_handles():
            if handle.pauses:
                handle.agent.release_pauses.remote()

    def health(self, needed_nodes: set[str]) -> list[tuple[NodeHandle, PodHealth | None]]:
        """Returns the health of each pod that responds, and None for each of `needed_nodes` that does not."""
        handles = list(self._handles.items())
        queried = [handle for node, handle in handles if node in needed_nodes or not handle.lost]
        needed = [handle for node, handle in handles if node in needed_nodes]
        return [(handle, health) for handle, health in _call_all("health", queried) if health or handle in needed]

    def _live_handles(self) -> list[NodeHandle]:
        return [handle for handle in list(self._handles.values()) if not handle.lost]

    def _discover_nodes(self) -> None:
        self._discovered_at = time.monotonic()
        for node in ray.nodes():
            role = next((role for role in self._roles if role.resource in node["Resources"]), None)
            if role and node["Alive"] and node["NodeID"] not in self._handles:
                self._handles[node["NodeID"]] = self._start_agent(role, node["NodeID"], node["NodeManagerAddress"])

    def _start_agent(self, role: WorkerRole, node: str, address: str) -> NodeHandle:
        on_that_node = NodeAffinitySchedulingStrategy(node, soft=False)
        actor_class = ray.remote(NodeAgent).options(num_cpus=0, scheduling_strategy=on_that_node)
        agent = actor_class.remote(self._pod_folder, bool(role.gpus), self._mark)
        if self._packed_code and not self._code_chunks:
            self._code_chunks = [ray.put(chunk) for chunk in code_archive.chunks(self._packed_code)]
        delivery_ref = agent.unpack.remote(self._code_chunks) if self._packed_code else None
        return NodeHandle(role.name, address, agent, agent.leaving.remote(), delivery_ref)

    def _update_leaving(self) -> None:
        """Takes in the agents' responses that have arrived, and queries those agents again."""
        pending = {handle.leaving_ref: handle for handle in self._live_handles() if not handle.leaving}
        if not pending:
            return
        ready, _ = ray.wait(list(pending), num_returns=len(pending), timeout=0)
        for ref in ready:
            handle = pending[ref]
            try:
                handle.leaving = ray.get(ref)
                handle.leaving_ref = handle.agent.leaving.remote()
            except RayError:
                handle.lost = True

    def _update_deliveries(self) -> None:
        for handle in self._handles.values():
            ref = handle.delivery_ref
            if not ref or not _is_ready(ref):
                continue
            handle.delivery_ref = None
            try:
                ray.get(ref)
            except RayTaskError:
                raise  # The unpacking itself has failed, and the pod is still there.
            except RayError:
                handle.lost = True


def _is_ready(ref: Any) -> bool:
    ready, _ = ray.wait([ref], timeout=0)
    return bool(ready)


def _call_all(method: str, handles: list[NodeHandle]) -> list[tuple[NodeHandle, Any]]:
    """Calls a method of each pod's agent. The result is None where the agent fails or does not respond in time."""
    if not handles:
        return []
    refs = [getattr(handle.agent, method).remote() for handle in handles]
    ready, _ = ray.wait(refs, num_returns=len(refs), timeout=_RESPONSE_SECONDS)

    def result_of(ref: Any) -> Any:
        try:
            return ray.get(ref) if ref in ready else None
        except RayError:
            return None

    return [(handle, result_of(ref)) for handle, ref in zip(handles, refs, strict=True)]
