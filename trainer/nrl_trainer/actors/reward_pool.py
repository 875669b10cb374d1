"""Runs the rewards in pods of their own, which may come and go.

Scoring jobs are split into tasks of one group each. Each worker runs one task at a time, and the task of a worker that
dies or leaves goes back to the front of the queue. Everything here runs in the driver's main thread, by polling.
"""

import logging
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import ray

from nrl_api.causes import Cause, RetryableError
from nrl_api.spec.training_spec import TrainingSpec
from nrl_pod.node_agent.agent_group import NodeAgentGroup
from nrl_trainer import debugging
from nrl_trainer.actors import placement
from nrl_trainer.actors.calls import ACTOR_LOST, Handle, Ref, finished, remote, result_of
from nrl_trainer.actors.placement import Slot
from nrl_trainer.rewards.functions import FunctionReward
from nrl_trainer.rewards.protocol import AuxiliaryTransports
from nrl_trainer.rewards.reward_set import CodePaths, JobResult, RewardSet, ScoringJob
from nrl_trainer.sandboxes.protocol import SandboxPool

log = logging.getLogger(__name__)
_RECONCILE_SECONDS = 1
_POLL_SECONDS = 0.005
_MAX_CRASHES = 3  # Of workers with the same task, or in a row as they load in one slot.


@debugging.with_post_mortem
class RewardWorker:
    """The Ray actor that runs rewards in a reward pod."""

    def load(
        self,
        spec: TrainingSpec,
        paths: CodePaths,
        models: AuxiliaryTransports,
        sandboxes: SandboxPool | None,
        prestop_folder: Path,
    ) -> None:
        debugging.register_process(prestop_folder, "A reward worker")
        self._reward_set = RewardSet.load(spec, paths)
        self._models = models
        self._sandboxes = sandboxes
        reward_fns = chain.from_iterable(self._reward_set.reward_fns.values())
        if any(isinstance(reward_fn, FunctionReward) for reward_fn in reward_fns):
            import torch  # noqa: F401 - for its seed, and here so that no step waits for it

    def run(self, job: ScoringJob) -> JobResult:
        return self._reward_set.run(job, self._models, self._sandboxes)


@dataclass
class _WorkerState:
    actor: Handle[RewardWorker]
    pending_ref: Ref[Any] | None  # Of the call that is under way. The first is `load`, and the others are `run`.
    task_index: int | None = None


class RewardPool:
    """Keeps a `RewardWorker` in each slot of the reward pods, and spreads scoring over them."""

    def __init__(
        self,
        current_slots: Callable[[], list[Slot]],
        start_loading: Callable[[Handle[RewardWorker]], Ref[None]],
        node_agents: NodeAgentGroup,
    ) -> None:
        """`start_loading` calls `load` on a new actor, and returns the call's ref."""
        self._current_slots = current_slots
        self._start_loading = start_loading
        self._node_agents = node_agents
        self._workers: dict[Slot, _WorkerState] = {}
        self._load_crashes: Counter[Slot] = Counter()
        self._reconciled_at = -math.inf
        # These three go by the index of a task in the current call of `run_jobs`.
        self._queue: deque[int] = deque()
        self._task_crashes: Counter[int] = Counter()
        self._results: dict[int, JobResult] = {}

    def wait_ready(self) -> None:
        """Waits until the workers of all pods that are there have loaded, and until there is at least one."""
        while not self._workers or any(worker.pending_ref for worker in self._workers.values()):
            self._poll()
            time.sleep(0.05)

    def run_jobs(self, jobs: Sequence[ScoringJob]) -> list[JobResult]:
        """Returns each job's result. A task is one group however many pods there are, so that changes no result."""
        tasks_by_job = [_split_by_group(job) for job in jobs]
        results = iter(self._run_tasks(list(chain.from_iterable(tasks_by_job))))
        return [_concatenate([next(results) for _ in tasks]) for tasks in tasks_by_job]

    def _run_tasks(self, tasks: list[ScoringJob]) -> list[JobResult]:
        self._queue = deque(range(len(tasks)))
        self._task_crashes = Counter()
        self._results = {}
        while len(self._results) < len(tasks):
            self._poll()
            for worker in self._workers.values():
                if not worker.pending_ref and self._queue:
                    worker.task_index = self._queue.popleft()
                    worker.pending_ref = remote(worker.actor, RewardWorker.run, tasks[worker.task_index])
            time.sleep(_POLL_SECONDS)  # Not inside Ray, which would swallow what a signal's handler raises there.
        return [self._results[index] for index in range(len(tasks))]

    def _poll(self) -> None:
        for slot, worker in list(self._workers.items()):
            if worker.pending_ref and finished([worker.pending_ref], 0):
                self._on_result(slot, worker, worker.pending_ref)
        if time.monotonic() - self._reconciled_at >= _RECONCILE_SECONDS:
            self._reconciled_at = time.monotonic()
            self._reconcile()

    def _reconcile(self) -> None:
        """Removes the workers of pods that are gone or leaving, and starts workers in new pods."""
        slots = [slot for slot in self._current_slots() if not self._node_agents.is_leaving(slot.node)]
        for slot in self._workers.keys() - slots:
            self._remove_worker(slot, "has left")
        for slot in slots:
            if slot not in self._workers and self._node_agents.has_code(slot.node):
                actor = placement.start_in_slot(RewardWorker, slot).actor
                self._workers[slot] = _WorkerState(actor, self._start_loading(actor))

    def _on_result(self, slot: Slot, worker: _WorkerState, ref: Ref[Any]) -> None:
        try:
            result = result_of(ref)
        except ACTOR_LOST as error:
            self._on_crash(slot, worker.task_index, error)
            return
        if worker.task_index is not None:
            self._results[worker.task_index] = result
        worker.pending_ref = None
        worker.task_index = None
        del self._load_crashes[slot]

    def _on_crash(self, slot: Slot, task_index: int | None, error: Exception) -> None:
        self._remove_worker(slot, "died")
        if self._node_agents.is_leaving(slot.node) or slot not in self._current_slots():
            return  # The work was not the cause.
        if task_index is None:
            self._load_crashes[slot] += 1
            crashes = self._load_crashes[slot]
            when = "as they loaded the rewards"
        else:
            self._task_crashes[task_index] += 1
            crashes = self._task_crashes[task_index]
            when = "on the completions of one prompt"
        if crashes >= _MAX_CRASHES:
            hint = "mend the rewards, or raise spec.cluster.rewards.memory"
            message = f"{_MAX_CRASHES} reward processes died {when}; {hint}"
            raise RetryableError(message, Cause.CRASHED, slot.address) from error

    def _remove_worker(self, slot: Slot, what_happened: str) -> None:
        worker = self._workers.pop(slot)
        ray.kill(worker.actor)
        if worker.task_index is not None:
            self._queue.appendleft(worker.task_index)
        log.warning("A reward process at %s %s, which leaves %d", slot.address, what_happened, len(self._workers))


def _split_by_group(job: ScoringJob) -> list[ScoringJob]:
    groups = groupby(job.inputs, lambda reward_input: reward_input.group)
    return [ScoringJob(job.list_field, list(inputs)) for _, inputs in groups]


def _concatenate(task_results: list[JobResult]) -> JobResult:
    by_reward = zip(*(result.outcomes for result in task_results), strict=True)
    outcomes = [list(chain.from_iterable(outcomes_by_task)) for outcomes_by_task in by_reward]
    return JobResult(outcomes, sum(result.replays for result in task_results))
