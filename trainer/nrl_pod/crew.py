"""The driver's view of the worker pods, through a sentinel in each. A local run has none."""

import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nrl_api.assignment import Assignment
from nrl_api.pods import ray_resource
from nrl_pod.sentinel import Health, Sentinel

_ANSWER_SECONDS = 10
_COUNT_SECONDS = 1


@dataclass
class Post:
    role: str
    address: str
    sentinel: Any
    question: Any
    leaving: bool = False
    lost: bool = False


class Crew:
    def __init__(self, assignment: Assignment) -> None:
        self._folder = Path(assignment.door)
        self._roles = {} if assignment.local else assignment.spec.cluster.workers
        self._posts: dict[str, Post] = {}  # By Ray's node.
        self._lock = threading.Lock()
        self._counted_at = -float("inf")

    def look(self) -> bool:
        """Whether a trainer pod is leaving. Never waits."""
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
            return any(post.leaving and post.role == "trainer" for post in self._posts.values())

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

    def health(self, ranks_on: set[str]) -> list[tuple[Post, Health | None]]:
        """Of the pods with ranks, where None means that one is gone, and of the rollout pods that are there."""
        posts = list(self._posts.items())
        wanted = [post for node, post in posts if node in ranks_on or not post.lost]
        needed = [post for node, post in posts if node in ranks_on]
        return [(post, health) for post, health in self._ask("health", wanted) if health or post in needed]

    def _count(self) -> None:
        self._counted_at = time.monotonic()
        for node in ray.nodes():
            role = next((role for role in self._roles if ray_resource(role) in node["Resources"]), None)
            if role and node["Alive"] and node["NodeID"] not in self._posts:
                self._posts[node["NodeID"]] = self._post(role, node["NodeID"], node["NodeManagerAddress"])

    def _post(self, role: str, node: str, address: str) -> Post:
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        kind = ray.remote(Sentinel).options(num_cpus=0, scheduling_strategy=there)
        sentinel = kind.remote(self._folder, bool(self._roles[role].gpus))
        return Post(role, address, sentinel, sentinel.leaving.remote())

    @staticmethod
    def _ask(method: str, posts: list[Post]) -> list[tuple[Post, Any]]:
        questions = [getattr(post.sentinel, method).remote() for post in posts]
        done = ray.wait(questions, num_returns=len(questions), timeout=_ANSWER_SECONDS)[0] if posts else []

        def answer(question: Any) -> Any:
            try:
                return ray.get(question) if question in done else None
            except RayError:
                return None

        return [(post, answer(question)) for post, question in zip(posts, questions, strict=True)]
