"""The sampler for rows that have a workflow or an environment. It decides which episodes run, and on which worker."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.actors.calls import Handle
from nrl_trainer.rollout.episodes.job import EpisodeJob, Position
from nrl_trainer.rollout.episodes.lockstep import Lockstep
from nrl_trainer.rollout.episodes.messages import EpisodeResult, EpisodeTask, WorkerOrders, WorkerReport
from nrl_trainer.rollout.episodes.worker_pool import EpisodeWorkerPool, PooledWorker
from nrl_trainer.rollout.router import EngineRouter
from nrl_trainer.rollout.sampler import RolloutProgress, RolloutRequest, StreamProgress

_POLL_SECONDS = 0.1
_REPORT_SECONDS = 0.05  # A worker without news answers after this long. New orders may have to wait as long.


@dataclass
class _RunningEpisode:
    job: EpisodeJob
    position: Position
    task: EpisodeTask
    worker: PooledWorker | None = None  # None until it is placed, and again once its worker is lost.


@dataclass
class _WorkerState:
    episode_ids: set[int] = field(default_factory=set)
    orders: WorkerOrders = field(default_factory=WorkerOrders)  # Those that it has yet to get.
    engines: list[Handle[Any]] | None = None  # Those that it has been told of.
    without_sandbox: frozenset[int] = frozenset()  # As of its last report.


class EpisodeScheduler:
    """Runs up to `concurrency` episodes of each workflow at a time. Those of a lost worker begin again on another."""

    def __init__(self, spec: TrainingSpec, router: EngineRouter, pool: EpisodeWorkerPool) -> None:
        self._spec = spec
        self._router = router
        self._pool = pool
        self._lockstep = Lockstep(router) if spec.episodes_run_in_lockstep else None
        self._concurrency = {field: workflow.concurrency for field, workflow in spec.workflows.items()}
        self._sandbox_users = spec.workflows_with_sandboxes
        self._num_sandboxes = spec.sandbox_pool.size if spec.sandbox_pool else 0
        self._jobs: dict[RolloutRequest, EpisodeJob] = {}
        self._running: dict[int, _RunningEpisode] = {}  # By their ids, in the order in which they were admitted.
        self._num_running: Counter[str] = Counter()  # By the field of each workflow.
        self._unplaced: list[int] = []
        self._workers: dict[PooledWorker, _WorkerState] = {}
        self._worker_of_last_failure: PooledWorker | None = None
        self._episode_ids = count()

    def submit(self, request: RolloutRequest) -> None:
        self._jobs[request] = EpisodeJob(request, self._spec)

    def poll(self, request: RolloutRequest) -> RolloutProgress:
        job = self._jobs[request]
        later_jobs = [] if self._lockstep else [other for other in self._jobs.values() if other is not job]
        deadline = time.monotonic() + _POLL_SECONDS
        advanced = False
        while not job.is_over:
            self._dispatch([job, *later_jobs])
            if time.monotonic() > deadline:
                return RolloutProgress(None, advanced)
            advanced |= self._wait_for_progress(_POLL_SECONDS)

        self._end_job(job)
        self._dispatch(later_jobs)  # These go on while the trainer learns.
        return RolloutProgress(job.groups(), num_replays=job.num_replays)

    def poll_groups(self, requests: Sequence[RolloutRequest], seconds: float) -> StreamProgress:
        jobs = [self._jobs[request] for request in requests]
        self._dispatch(jobs)
        advanced = self._wait_for_progress(seconds)
        ended_jobs = [job for job in jobs if job.is_over]
        for job in ended_jobs:
            self._end_job(job)
        self._dispatch([job for job in jobs if not job.is_over])
        groups = [group for job in jobs for group in job.take_finished_groups()]
        return StreamProgress(groups, advanced, sum(job.num_replays for job in ended_jobs))

    def close(self) -> None:
        self._jobs.clear()
        self._pool.close()

    def _end_job(self, job: EpisodeJob) -> None:
        """Forgets a job that is over, or raises if it has failed."""
        del self._jobs[job.request]
        if job.has_failed and self._worker_of_last_failure:
            self._pool.post_mortem(self._worker_of_last_failure)
        job.report_failures()
        self._pool.forget_crashes()

    def _dispatch(self, jobs: list[EpisodeJob]) -> None:
        """Admits the episodes that there is room for, and gives each worker its orders."""
        self._follow_the_pool()
        # An evaluation goes first, since the engines get no new weights until it ends.
        evaluations = [job for job in self._jobs.values() if job.request.is_evaluation]
        for job in (*evaluations, *jobs):
            self._admit(job)
        self._place()
        engines = self._router.engines
        for worker, state in self._workers.items():
            if not self._lockstep and state.engines != engines:
                state.engines = engines
                state.orders.engines = engines
            if state.orders or (not worker.calls and self._will_have_news(state)):
                self._pool.send(worker, state.orders, 0 if worker.calls else _REPORT_SECONDS)
                state.orders = WorkerOrders()

    def _follow_the_pool(self) -> None:
        """Takes on new workers, and has the episodes of lost ones begin again."""
        workers = self._pool.workers
        for worker in self._workers.keys() - workers:
            for episode_id in sorted(self._workers.pop(worker).episode_ids):
                episode = self._running[episode_id]
                episode.worker = None
                episode.job.num_replays += 1
                self._unplaced.append(episode_id)
                if self._lockstep:
                    self._lockstep.withdraw(episode_id)
        for worker in workers:
            if worker not in self._workers:
                self._workers[worker] = _WorkerState()

    def _admit(self, job: EpisodeJob) -> None:
        for workflow_field, positions in job.not_started.items():
            while positions and not job.has_failed and self._has_room(workflow_field):
                position = positions.popleft()
                episode_id = next(self._episode_ids)
                self._running[episode_id] = _RunningEpisode(job, position, job.task(position))
                self._num_running[workflow_field] += 1
                self._unplaced.append(episode_id)

    def _has_room(self, workflow_field: str) -> bool:
        if self._num_running[workflow_field] >= self._concurrency[workflow_field]:
            return False
        if self._lockstep and workflow_field in self._sandbox_users:
            # The episodes that hold the sandboxes would wait, for their turn, for one that waits for a sandbox.
            return sum(self._num_running[field] for field in self._sandbox_users) < self._num_sandboxes
        return True

    def _place(self) -> None:
        """Gives each episode without a worker to the one that has the fewest."""
        if not (self._workers and self._unplaced):
            return
        engines = [] if self._lockstep else self._router.engines
        placed = (episode for episode in self._running.values() if episode.worker)
        engine_loads = Counter(episode.job.engine_of_row.get(episode.position[0]) for episode in placed)
        for episode_id in self._unplaced:
            worker, state = min(self._workers.items(), key=lambda item: len(item[1].episode_ids))
            episode = self._running[episode_id]
            episode.worker = worker
            state.episode_ids.add(episode_id)
            state.orders.tasks[episode_id] = episode.task
            if engines:
                engine = _engine_for(episode, engines, engine_loads)
                engine_loads[engine] += 1
                state.orders.engine_of_group[episode.task.group] = engine
        self._unplaced.clear()

    def _will_have_news(self, state: _WorkerState) -> bool:
        if self._lockstep:
            return not all(map(self._lockstep.is_waiting, state.episode_ids))
        return bool(state.episode_ids)

    def _wait_for_progress(self, seconds: float) -> bool:
        """Waits a moment for the engines or the workers, and returns whether the run has advanced."""
        if self._lockstep:
            by_position = sorted(self._running, key=lambda episode_id: self._running[episode_id].position)
            without_sandbox = {episode_id for state in self._workers.values() for episode_id in state.without_sandbox}
            self._lockstep.begin_turn_if_ready(by_position, without_sandbox)
            if self._lockstep.is_generating:
                completions, advanced = self._lockstep.poll()
                for episode_id, completion in completions.items():
                    self._orders_for(episode_id).completions[episode_id] = completion
                return advanced
        advanced = self._router.check_engines()
        for worker, report in self._pool.collect(seconds):
            self._take_report(worker, report)
            advanced |= report.is_running_workflows or bool(report.results)
        return advanced

    def _take_report(self, worker: PooledWorker, report: WorkerReport) -> None:
        self._workers[worker].without_sandbox = report.without_sandbox
        if report.has_lost_engine:
            self._workers[worker].engines = None
        for episode_id, request in report.requests.items():
            assert self._lockstep, "otherwise workers call the engines themselves"
            if completion := self._lockstep.ask(episode_id, request):
                self._orders_for(episode_id).completions[episode_id] = completion
        for episode_id, result in report.results.items():
            self._end_episode(worker, episode_id, result)

    def _end_episode(self, worker: PooledWorker, episode_id: int, result: EpisodeResult) -> None:
        episode = self._running.pop(episode_id)
        episode.job.record(episode.position, result)
        self._workers[worker].episode_ids.remove(episode_id)
        self._num_running[episode.task.workflow_field] -= 1
        if self._lockstep:
            self._lockstep.forget(episode_id)
        if not result.episode:
            self._worker_of_last_failure = worker

    def _orders_for(self, episode_id: int) -> WorkerOrders:
        worker = self._running[episode_id].worker
        assert worker, "only a placed episode makes requests"
        return self._workers[worker].orders


def _engine_for(
    episode: _RunningEpisode, engines: list[Handle[Any]], loads: Counter[Handle[Any] | None]
) -> Handle[Any]:
    """Returns the engine that has the prefix of the episode's prompt, or else the one with the fewest episodes."""
    row, _ = episode.position
    engine_of_row = episode.job.engine_of_row
    if engine_of_row.get(row) not in engines:
        engine_of_row[row] = min(engines, key=loads.__getitem__)
    return engine_of_row[row]
