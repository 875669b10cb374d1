"""The driver's handles on the episode workers, whose pods may come and go."""

import logging
import math
import sys
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

import ray
from ray import cloudpickle

from nrl_api.causes import Cause, RetryableError
from nrl_pod.debugger import hook
from nrl_pod.node_agent.agent_group import NodeAgentGroup
from nrl_trainer.actors import placement
from nrl_trainer.actors.calls import ACTOR_LOST, Handle, Ref, finished, remote, result_of
from nrl_trainer.actors.placement import Slot
from nrl_trainer.rollout.episodes.messages import WorkerOrders, WorkerReport
from nrl_trainer.rollout.episodes.worker import EpisodeWorker, EpisodeWorkerConfig

log = logging.getLogger(__name__)
_RECONCILE_SECONDS = 1
_READY_POLL_SECONDS = 0.05
_CLOSE_SECONDS = 2
_MAX_CRASHES = 3  # In one slot, with no request for rollouts finished in between.


@dataclass(eq=False)
class PooledWorker:
    """An episode worker, and the calls to it that are under way."""

    actor: Handle[EpisodeWorker]
    loading: Ref[None] | None  # None once it has loaded.
    calls: deque[Ref[WorkerReport]] = field(default_factory=deque)


class EpisodeWorkerPool:
    """Keeps an `EpisodeWorker` in each slot of the episode pods that are there."""

    def __init__(self, config: EpisodeWorkerConfig, node_agents: NodeAgentGroup, *, local: bool) -> None:
        """Starts the workers, without waiting for them."""
        self._config = config
        self._node_agents = node_agents
        self._local = local
        self._workers: dict[Slot, PooledWorker] = {}
        self._crashes: dict[Slot, int] = {}
        self._reconciled_at = -math.inf
        _pickle_remote_code_by_value(config.chat.tokenizer)
        self._reconcile()

    @property
    def workers(self) -> list[PooledWorker]:
        """Those that can take episodes. One that is no longer among them has been lost, with its episodes."""
        return [worker for worker in self._workers.values() if not worker.loading]

    def wait_until_ready(self) -> None:
        """Waits until the workers of all pods that are there have loaded, and until there is at least one."""
        while not self._workers or any(worker.loading for worker in self._workers.values()):
            self.collect(_READY_POLL_SECONDS)

    def send(self, worker: PooledWorker, orders: WorkerOrders, seconds: float) -> None:
        """Begins a call of `EpisodeWorker.exchange`, whose report `collect` returns."""
        worker.calls.append(remote(worker.actor, EpisodeWorker.exchange, orders, seconds))

    def collect(self, seconds: float) -> list[tuple[PooledWorker, WorkerReport]]:
        """Waits up to `seconds` for a report, and returns all that have come. It also looks after the pods."""
        self._reconcile()
        next_calls = [worker.calls[0] for worker in self._workers.values() if worker.calls]
        if not next_calls:
            time.sleep(seconds)
        ended_calls = finished(next_calls, seconds, wait_for_all=False)
        reports = []
        for slot, worker in list(self._workers.items()):
            try:
                if worker.loading and finished([worker.loading], seconds=0):
                    result_of(worker.loading)
                    worker.loading = None
                if worker.calls and worker.calls[0] in ended_calls:
                    reports.append((worker, result_of(worker.calls.popleft())))
            except ACTOR_LOST as error:
                self._on_death(slot, error)
        return reports

    def forget_crashes(self) -> None:
        self._crashes.clear()

    def post_mortem(self, worker: PooledWorker) -> None:
        """In a debugged run, waits while the worker offers its last failed episode to a debugger."""
        if hook.enabled():
            with suppress(*ACTOR_LOST):
                result_of(remote(worker.actor, EpisodeWorker.post_mortem))

    def close(self) -> None:
        """Ends the workers, once they have had a moment to give back their sandboxes."""
        finished([remote(worker.actor, EpisodeWorker.close) for worker in self.workers], _CLOSE_SECONDS)
        while self._workers:
            _, worker = self._workers.popitem()
            ray.kill(worker.actor)

    def _current_slots(self) -> list[Slot]:
        slots = placement.process_slots("episodes", self._config.spec.workers["episodes"], local=self._local)
        return [slot for slot in slots if not self._node_agents.is_leaving(slot.node)]

    def _reconcile(self) -> None:
        """Removes the workers of pods that are gone or leaving, and starts workers where they are missing."""
        if time.monotonic() - self._reconciled_at < _RECONCILE_SECONDS:
            return
        self._reconciled_at = time.monotonic()
        slots = self._current_slots()
        for slot in self._workers.keys() - slots:
            self._remove(slot, "has left")
        for slot in slots:
            if slot not in self._workers and self._node_agents.has_code(slot.node):
                actor = placement.start_in_slot(EpisodeWorker, slot).actor
                self._workers[slot] = PooledWorker(actor, remote(actor, EpisodeWorker.load, self._config))

    def _on_death(self, slot: Slot, error: Exception) -> None:
        self._remove(slot, "died")
        self._crashes[slot] = self._crashes.get(slot, 0) + 1  # A pod's successor has other slots.
        if self._crashes[slot] >= _MAX_CRASHES:
            hint = "mend the workflow, or raise spec.cluster.episodes.memory"
            message = f"{_MAX_CRASHES} episode workers died in a row; {hint}"
            raise RetryableError(message, Cause.CRASHED, slot.address) from error

    def _remove(self, slot: Slot, what_happened: str) -> None:
        ray.kill(self._workers.pop(slot).actor)
        log.warning("An episode worker at %s %s, which leaves %d", slot.address, what_happened, len(self._workers))


def _pickle_remote_code_by_value(tokenizer: object) -> None:
    """Makes a tokenizer's class travel with it if that came with the model, since the episode pods have no model."""
    module_name = type(tokenizer).__module__
    if module_name.startswith("transformers_modules."):
        cloudpickle.register_pickle_by_value(sys.modules[module_name])
