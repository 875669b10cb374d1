"""Rewards on pods of their own, which may come and go. What one owed when it left goes to the others."""

import logging
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import ray

from nrl_api.causes import Cause, RetryableError
from nrl_api.spec.root import TrainingSpec
from nrl_pod.node_agent.agent_group import NodeAgentGroup
from nrl_trainer import debugging
from nrl_trainer.actors import placement
from nrl_trainer.actors.calls import LOSS
from nrl_trainer.actors.placement import Slot
from nrl_trainer.rewards.functions import FunctionReward
from nrl_trainer.rewards.protocol import AuxiliaryTransports
from nrl_trainer.rewards.reward_set import CodePaths, JobOutcomes, RewardSet, ScoringJob

log = logging.getLogger(__name__)
_LOOK_SECONDS = 1
_PAUSE_SECONDS = 0.005
_DEATHS = 3  # Of processes with the same work, or in a row as they load in one seat.


@debugging.with_post_mortem
class RewardWorker:
    def load(self, spec: TrainingSpec, folders: CodePaths, models: AuxiliaryTransports, door: Path) -> None:
        debugging.register_process(door, "A reward worker")
        self._panel = RewardSet.load(spec, folders)
        self._models = models
        if any(isinstance(each, FunctionReward) for graders in self._panel.graders.values() for each in graders):
            import torch  # noqa: F401 - for its seed, and here so that no step waits for it

    def grade(self, job: ScoringJob) -> JobOutcomes:
        return self._panel.grade(job, self._models)


@dataclass
class _Worker:
    actor: Any
    call: Any  # Under way. The first is the loading.
    piece: int | None = None


class RewardPool:
    def __init__(self, seats: Callable[[], list[Slot]], load: Callable[[Any], Any], crew: NodeAgentGroup) -> None:
        """`seats` are those that there are just now. `load` sets an actor going, and returns what to wait for."""
        self._seats = seats
        self._load = load
        self._crew = crew
        self._workers: dict[Slot, _Worker] = {}
        self._false_starts: Counter[Slot] = Counter()
        self._looked_at = -math.inf
        self._waiting: deque[int] = deque()
        self._deaths: Counter[int] = Counter()
        self._grades: dict[int, JobOutcomes] = {}

    def muster(self) -> None:
        """Waits for the processes of all pods that are there, and for at least one."""
        while not self._workers or any(worker.call for worker in self._workers.values()):
            self._tend()
            time.sleep(0.05)

    def grade(self, jobs: Sequence[ScoringJob]) -> list[JobOutcomes]:
        """Group by group however many pods there are, so that their number changes no result."""
        cut = [
            [ScoringJob(job.field, list(some)) for _, some in groupby(job.entries, lambda each: each.group)]
            for job in jobs
        ]
        pieces = [piece for some in cut for piece in some]
        self._waiting = deque(range(len(pieces)))
        self._deaths = Counter()
        self._grades = {}
        while len(self._grades) < len(pieces):
            self._tend()
            for worker in self._workers.values():
                if not worker.call and self._waiting:
                    worker.piece = self._waiting.popleft()
                    worker.call = worker.actor.grade.remote(pieces[worker.piece])
            time.sleep(_PAUSE_SECONDS)  # Not inside Ray, which would swallow what a signal's handler raises there.
        stream = (self._grades[at] for at in range(len(pieces)))
        return [_joined([next(stream) for _ in some]) for some in cut]

    def _tend(self) -> None:
        for seat, worker in list(self._workers.items()):
            if worker.call and ray.wait([worker.call], timeout=0)[0]:
                self._hear(seat, worker)
        if time.monotonic() - self._looked_at < _LOOK_SECONDS:
            return
        self._looked_at = time.monotonic()
        seats = [seat for seat in self._seats() if not self._crew.is_leaving(seat.node)]
        for seat in self._workers.keys() - seats:
            self._retire(seat, "has left")
        for seat in seats:
            if seat not in self._workers and self._crew.has_code(seat.node):
                actor = placement.seat(RewardWorker, seat).actor
                self._workers[seat] = _Worker(actor, self._load(actor))

    def _hear(self, seat: Slot, worker: _Worker) -> None:
        try:
            grades = ray.get(worker.call)
        except LOSS as error:
            self._bury(seat, worker.piece, error)
            return
        if worker.piece is not None:
            self._grades[worker.piece] = grades
        worker.call = worker.piece = None
        del self._false_starts[seat]

    def _bury(self, seat: Slot, piece: int | None, error: Exception) -> None:
        self._retire(seat, "died")
        if self._crew.is_leaving(seat.node) or seat not in self._seats():  # Then the work was not the cause.
            return
        if piece is None:
            self._false_starts[seat] += 1
        else:
            self._deaths[piece] += 1
        if (self._false_starts[seat] if piece is None else self._deaths[piece]) >= _DEATHS:
            when = "as they loaded the rewards" if piece is None else "on the replies to one prompt"
            message = f"{_DEATHS} reward processes died {when}; mend the rewards, or raise spec.cluster.rewards.memory"
            raise RetryableError(message, Cause.CRASHED, seat.address) from error

    def _retire(self, seat: Slot, why: str) -> None:
        worker = self._workers.pop(seat)
        ray.kill(worker.actor)
        if worker.piece is not None:
            self._waiting.appendleft(worker.piece)
        log.warning("A reward process at %s %s, which leaves %d", seat.address, why, len(self._workers))


def seats_of(spec: TrainingSpec, *, local: bool) -> list[Slot]:
    """One for each whole core of a pod. In a local run, a replica is one process."""
    pods = spec.cluster.workers["rewards"]
    found = placement.seats("rewards", pods, gpus_each=1)
    return found if local else [replace(pod, index=at) for pod in found for at in range(max(1, int(pods.cores)))]


def _joined(pieces: list[JobOutcomes]) -> JobOutcomes:
    return [[outcome for outcomes in of_a_reward for outcome in outcomes] for of_a_reward in zip(*pieces, strict=True)]
