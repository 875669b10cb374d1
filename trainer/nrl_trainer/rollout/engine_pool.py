"""Engines on rollout pods of their own, which may come and go while the run trains.

empty slot ──reconcile──> loading ──admit_loaded_engines──> in the router ──its pod leaves, or it fails──> empty slot
"""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import ray
from ray.exceptions import RayError

from nrl_api.causes import Cause, RetryableError
from nrl_api.protocol.events import AttemptEnded
from nrl_api.spec.pods import Workers
from nrl_pod.node_agent.agent_group import NodeAgentGroup
from nrl_trainer import failures
from nrl_trainer.actors import placement
from nrl_trainer.actors.calls import ACTOR_LOST, Handle, Ref, finished, result_of
from nrl_trainer.actors.engine_worker import EngineWorker
from nrl_trainer.actors.placement import PlacedActor, Slot
from nrl_trainer.rollout.router import EngineRouter

log = logging.getLogger(__name__)
_RECONCILE_SECONDS = 1
_READY_POLL_SECONDS = 0.1
_MAX_FAILURES_IN_SLOT = 4
_BACKOFF_SECONDS = 5  # For each failure in a slot, so that the last engine's GPU memory is freed.


class EnginesLost(RetryableError):
    """The engines in one slot keep failing."""


@dataclass
class _PooledEngine:
    actor: Handle[EngineWorker]
    loading: Ref[None] | None  # None once it has been admitted.


class EnginePool:
    """Keeps an engine in each slot of the rollout pods that are there, and the router up to date with them."""

    def __init__(
        self,
        pods: Workers,
        gpus_each: int,
        start_engine: Callable[[PlacedActor[EngineWorker]], Ref[None]],
        node_agents: NodeAgentGroup,
    ) -> None:
        self.router = EngineRouter([], replaceable=True)
        self._pods = pods
        self._gpus_each = gpus_each
        self._start_engine = start_engine
        self._node_agents = node_agents
        self._engines: dict[Slot, _PooledEngine] = {}
        self._num_failures: Counter[Slot] = Counter()
        self._failed_at: dict[Slot, float] = {}
        self._reconciled_at = -math.inf
        self._has_been_ready = False

    def wait_until_ready(self) -> None:
        """Waits for the engines of all pods that are there, and for at least one."""
        while not self.router.engines or any(engine.loading for engine in self._engines.values()):
            self.reconcile()
            if not self.admit_loaded_engines():
                time.sleep(_READY_POLL_SECONDS)
        self._has_been_ready = True

    def reconcile(self) -> None:
        """Lets leaving pods go, and starts an engine wherever one is missing. It must not run within a weight sync."""
        if time.monotonic() - self._reconciled_at < _RECONCILE_SECONDS:
            return
        self._reconciled_at = time.monotonic()
        slots = placement.slots("rollout", self._pods, self._gpus_each)
        rollout_nodes = {slot.node for slot in slots}
        leaving_nodes = [node for node in self._node_agents.leaving_nodes() if node in rollout_nodes]
        for slot, engine in list(self._engines.items()):
            if slot.node in leaving_nodes:
                self._retire(slot, "is leaving")
            elif slot not in slots:
                self._retire(slot, "was lost")
            elif not engine.loading and not self.router.has_engine(engine.actor):
                self._record_failure(slot, self.router.failures.pop(id(engine.actor), None))
        for node in leaving_nodes:
            self._node_agents.release(node)
        for slot in slots:
            if slot not in self._engines and self._can_start_in(slot):
                placed = placement.start_in_slot(EngineWorker, slot)
                self._engines[slot] = _PooledEngine(placed.actor, self._start_engine(placed))

    def admit_loaded_engines(self) -> bool:
        """Returns whether any engine has joined the router. It has the pretrained weights, so a sync must follow."""
        has_joined = False
        for slot, engine in list(self._engines.items()):
            if not engine.loading or not finished([engine.loading], seconds=0):
                continue
            try:
                result_of(engine.loading)
            except RayError as error:
                if not self._has_been_ready and not isinstance(error, ACTOR_LOST):
                    raise  # An engine that cannot load at the start would fail in the same way again.
                self._record_failure(slot, failures.describe(error))
                continue
            engine.loading = None
            has_joined = True
            self.router.add_engine(engine.actor)
            log.info("An engine at %s has joined, which makes %d", slot.address, len(self.router.engines))
        return has_joined

    def _can_start_in(self, slot: Slot) -> bool:
        seconds_since_failure = time.monotonic() - self._failed_at.get(slot, -math.inf)
        if seconds_since_failure <= _BACKOFF_SECONDS * self._num_failures[slot]:
            return False
        return not self._node_agents.is_leaving(slot.node) and self._node_agents.has_code(slot.node)

    def _record_failure(self, slot: Slot, failure: AttemptEnded | None) -> None:
        """Retires a slot's engine, and ends the attempt if too many have failed there."""
        cause = failure.cause if failure and failure.cause else Cause.CRASHED
        reason = f"failed ({failure.message})" if failure and cause is not Cause.CRASHED else "died"
        self._retire(slot, reason)
        self._num_failures[slot] += 1
        self._failed_at[slot] = time.monotonic()
        if (count := self._num_failures[slot]) >= _MAX_FAILURES_IN_SLOT:
            message = f"engines in the pod at {slot.address} were lost {count} times; the last {reason}"
            raise EnginesLost(message, cause if cause.budget else Cause.CRASHED, slot.address)

    def _retire(self, slot: Slot, reason: str) -> None:
        actor = self._engines.pop(slot).actor
        self.router.remove_engine(actor)
        ray.kill(actor)
        log.warning("An engine at %s %s, which leaves %d", slot.address, reason, len(self.router.engines))
