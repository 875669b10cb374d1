"""Engines on pods of their own, which may come and go while the run trains."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from nrl_api.causes import Cause, RetryableError
from nrl_api.protocol.events import AttemptEnded
from nrl_api.spec.pods import Workers
from nrl_pod.node_agent.agent_group import NodeAgentGroup
from nrl_trainer import failures
from nrl_trainer.actors import placement
from nrl_trainer.actors.calls import LOSS
from nrl_trainer.actors.placement import PlacedActor, Slot
from nrl_trainer.rollout.router import EngineRouter

log = logging.getLogger(__name__)
_LOOK_SECONDS = 1
_DEATHS_IN_ONE_SEAT = 4
_REST_SECONDS = 5  # For the last engine's GPU memory to be freed.


@dataclass
class _Engine:
    actor: Any
    loading: Any  # Until it is admitted.


class EnginePool:
    def __init__(
        self, workers: Workers, width: int, kind: type, load: Callable[[PlacedActor], Any], crew: NodeAgentGroup
    ) -> None:
        """`load` sets an actor of `kind` going, and returns what to wait for."""
        self.rollouts = EngineRouter([], replaceable=True)
        self._workers = workers
        self._width = width
        self._kind = kind
        self._load = load
        self._crew = crew
        self._engines: dict[Slot, _Engine] = {}
        self._deaths: Counter[Slot] = Counter()
        self._died_at: dict[Slot, float] = {}
        self._looked_at = -math.inf
        self._mustered = False

    def muster(self) -> None:
        """Waits for the engines of all pods that are there, and for at least one."""
        while not self.rollouts.replicas or any(engine.loading for engine in self._engines.values()):
            self.tend()
            if not self.admit():
                time.sleep(0.1)
        self._mustered = True

    def tend(self) -> None:
        """Lets leaving pods go, and starts an engine wherever one is missing. Not to be called within a sync."""
        if time.monotonic() - self._looked_at < _LOOK_SECONDS:
            return
        self._looked_at = time.monotonic()
        seats = placement.seats("rollout", self._workers, self._width)
        leaving = [node for node in self._crew.leaving_nodes() if any(seat.node == node for seat in seats)]
        for seat, engine in list(self._engines.items()):
            if seat.node in leaving or seat not in seats:
                self._retire(seat, "is leaving" if seat.node in leaving else "was lost")
            elif not engine.loading and not any(each is engine.actor for each in self.rollouts.replicas):
                self._bury(seat, self.rollouts.failures.pop(id(engine.actor), None))
        for node in leaving:
            self._crew.release(node)
        for seat in seats:
            rested = time.monotonic() - self._died_at.get(seat, -math.inf) > _REST_SECONDS * self._deaths[seat]
            if seat not in self._engines and rested and self._is_open(seat):
                placed = placement.seat(self._kind, seat)
                self._engines[seat] = _Engine(placed.actor, self._load(placed))

    def admit(self) -> bool:
        """Whether any engine has joined. It has the pretrained weights, so a sync must follow."""
        joined = False
        for seat, engine in list(self._engines.items()):
            if engine.loading and ray.wait([engine.loading], timeout=0)[0]:
                try:
                    ray.get(engine.loading)
                except RayError as error:
                    if not self._mustered and not isinstance(error, LOSS):
                        raise
                    self._bury(seat, failures.describe(error))
                    continue
                engine.loading = None
                joined = True
                self.rollouts.replicas = [*self.rollouts.replicas, engine.actor]
                log.info("An engine at %s has joined, which makes %d", seat.address, len(self.rollouts.replicas))
        return joined

    def _is_open(self, seat: Slot) -> bool:
        return not self._crew.is_leaving(seat.node) and self._crew.has_code(seat.node)

    def _bury(self, seat: Slot, failure: AttemptEnded | None) -> None:
        cause = failure.cause if failure and failure.cause else Cause.CRASHED
        how = f"failed ({failure.message})" if failure and cause is not Cause.CRASHED else "died"
        self._retire(seat, how)
        self._deaths[seat] += 1
        self._died_at[seat] = time.monotonic()
        if self._deaths[seat] >= _DEATHS_IN_ONE_SEAT:
            message = f"engines in the pod at {seat.address} were lost {self._deaths[seat]} times; the last {how}"
            raise RetryableError(message, cause if cause.budget else Cause.CRASHED, seat.address)

    def _retire(self, seat: Slot, why: str) -> None:
        actor = self._engines.pop(seat).actor
        self.rollouts.drop(actor)
        ray.kill(actor)
        log.warning("An engine at %s %s, which leaves %d", seat.address, why, len(self.rollouts.replicas))
