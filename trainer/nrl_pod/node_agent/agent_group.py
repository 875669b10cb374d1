"""The driver's view of the worker pods, through a sentinel in each. A local run has none."""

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

_ANSWER_SECONDS = 10
_COUNT_SECONDS = 1


@dataclass
class NodeHandle:
    role: str
    address: str
    sentinel: Any
    question: Any
    delivery: Any  # Of the code, until it has arrived.
    leaving: bool = False
    lost: bool = False
    pauses: list[Pause] = field(default_factory=list)
    asked_for_pauses: Any = None


class NodeAgentGroup:
    def __init__(
        self, door: Path, roles: Sequence[WorkerRole], packed: IO[bytes] | None = None, mark: str | None = None
    ) -> None:
        """`packed` is the cargo that each pod gets, also one that joins later. `mark` is a program's processes'."""
        self._mark = mark
        self._folder = door
        self._roles = roles
        self._cargo = packed
        self._chunks: list[Any] = []
        self._posts: dict[str, NodeHandle] = {}  # By Ray's node.
        self._lock = threading.Lock()
        self._counted_at = -float("inf")

    def poll_termination(self) -> bool:
        """Whether a pod that the attempt needs is leaving. Never waits."""
        with self._lock:
            if self._roles and time.monotonic() - self._counted_at > _COUNT_SECONDS:
                self._count()
            asked = {post.question: post for post in self._posts.values() if not (post.leaving or post.lost)}
            for answer in ray.wait(list(asked), num_returns=len(asked), timeout=0)[0] if asked else ():
                post = asked[answer]
                try:
                    post.leaving, post.question = ray.get(answer), post.sentinel.leaving.remote()
                except RayError:
                    post.lost = True
            for node, post in self._posts.items():
                if post.role == "rewards" and post.leaving and not post.lost:  # Others redo what it has begun.
                    self.release(node)
            return any(post.leaving and post.role in NEEDED_ROLES for post in self._posts.values())

    def has_code(self, node: str | None = None) -> bool:
        """Whether the code has reached that pod, or else as many trainer pods as there must be and all others."""
        if not self._cargo:
            return True
        self.poll_termination()
        with self._lock:
            for post in self._posts.values():
                if post.delivery and ray.wait([post.delivery], timeout=0)[0]:
                    delivery = post.delivery
                    post.delivery = None
                    try:
                        ray.get(delivery)
                    except RayTaskError:
                        raise
                    except RayError:
                        post.lost = True
            there = {each: not post.delivery for each, post in self._posts.items() if not post.lost}
        if node:
            return there.get(node, False)
        wanted = sum(role.replicas for role in self._roles if role.name == "trainer")
        return all(there.values()) and len(self.nodes("trainer") & there.keys()) >= wanted

    def nodes(self, role: str) -> set[str]:
        return {node for node, post in list(self._posts.items()) if post.role == role}

    def is_leaving(self, node: str) -> bool:
        return node in self._posts and self._posts[node].leaving

    def leaving_nodes(self) -> list[str]:
        with self._lock:
            return [node for node, post in self._posts.items() if post.leaving and not post.lost]

    def release(self, node: str) -> None:
        """Lets the pod go."""
        self._posts[node].lost = True
        ray.kill(self._posts[node].sentinel)

    def stacks(self) -> str:
        answers = self._ask("stacks", [post for post in list(self._posts.values()) if not post.lost])
        return "".join(
            f"==> The {post.role} pod at {post.address} did not answer\n\n" if text is None else text
            for post, text in answers
        )

    def end_processes(self) -> None:
        """Ends what the program's tasks and actors have started in the worker pods."""
        self.poll_termination()
        self._ask("end_processes", [post for post in list(self._posts.values()) if not post.lost])

    def pauses(self) -> list[tuple[str, Pause]]:
        """With the addresses of their pods, as those last answered. Never waits."""
        posts = [post for post in list(self._posts.values()) if not post.lost]
        for post in posts:
            if post.asked_for_pauses and not ray.wait([post.asked_for_pauses], timeout=0)[0]:
                continue
            try:
                post.pauses = ray.get(post.asked_for_pauses) if post.asked_for_pauses else []
            except RayError:
                post.pauses = []
            post.asked_for_pauses = post.sentinel.pauses.remote()
        return [(post.address, pause) for post in posts for pause in post.pauses]

    def release_pauses(self) -> None:
        for post in list(self._posts.values()):
            if post.pauses and not post.lost:
                post.sentinel.release_pauses.remote()

    def health(self, ranks_on: set[str]) -> list[tuple[NodeHandle, PodHealth | None]]:
        """Of the pods with ranks, where None means that one is gone, and of the others that are there."""
        posts = list(self._posts.items())
        wanted = [post for node, post in posts if node in ranks_on or not post.lost]
        needed = [post for node, post in posts if node in ranks_on]
        return [(post, health) for post, health in self._ask("health", wanted) if health or post in needed]

    def _count(self) -> None:
        self._counted_at = time.monotonic()
        for node in ray.nodes():
            role = next((role for role in self._roles if role.resource in node["Resources"]), None)
            if role and node["Alive"] and node["NodeID"] not in self._posts:
                self._posts[node["NodeID"]] = self._post(role, node["NodeID"], node["NodeManagerAddress"])

    def _post(self, role: WorkerRole, node: str, address: str) -> NodeHandle:
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        kind = ray.remote(NodeAgent).options(num_cpus=0, scheduling_strategy=there)
        sentinel = kind.remote(self._folder, bool(role.gpus), self._mark)
        if self._cargo and not self._chunks:
            self._chunks = [ray.put(chunk) for chunk in code_archive.chunks(self._cargo)]
        delivery = sentinel.unpack.remote(self._chunks) if self._cargo else None
        return NodeHandle(role.name, address, sentinel, sentinel.leaving.remote(), delivery)

    @staticmethod
    def _ask(method: str, posts: list[NodeHandle]) -> list[tuple[NodeHandle, Any]]:
        questions = [getattr(post.sentinel, method).remote() for post in posts]
        done = ray.wait(questions, num_returns=len(questions), timeout=_ANSWER_SECONDS)[0] if posts else []

        def answer(question: Any) -> Any:
            try:
                return ray.get(question) if question in done else None
            except RayError:
                return None

        return [(post, answer(question)) for post, question in zip(posts, questions, strict=True)]
