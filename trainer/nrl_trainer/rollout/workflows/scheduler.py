"""The sampler of a run with a workflow. It starts the episodes, and carries their requests to the engines."""

import logging
import time
from collections import deque
from contextlib import ExitStack, chdir
from dataclasses import dataclass
from itertools import chain, groupby, product

from nrl_api.causes import RetryableError
from nrl_api.errors import UserError, one_line
from nrl_api.spec.root import TrainingSpec
from nrl_trainer.data.chat.renderer import ChatRenderer
from nrl_trainer.experience import Group
from nrl_trainer.rollout.router import EngineRouter
from nrl_trainer.rollout.sampler import RolloutProgress, RolloutRequest
from nrl_trainer.rollout.workflows.context import WorkflowContext
from nrl_trainer.rollout.workflows.episode_runner import EpisodeRunner
from nrl_trainer.rollout.workflows.function import WorkflowFn

log = logging.getLogger(__name__)
_TOLERATED_FAILURE_SHARE = 0.5
_POLL_SECONDS = 0.1
_ENGINE_WAIT_SECONDS = 0.02  # Outside lockstep, a new request may have to wait this long for its engine.
_WORK_AHEAD_SECONDS = 0.5


class _Job:
    """The episodes of one rollout request."""

    def __init__(self, request: RolloutRequest) -> None:
        self.request = request
        self.size = len(request.prompts) * request.group_size
        self.not_started = deque(product(range(len(request.prompts)), range(request.group_size)))  # Row and number.
        self.ended: list[EpisodeRunner] = []
        self.num_failed = 0

    @property
    def has_failed(self) -> bool:
        return self.num_failed > _TOLERATED_FAILURE_SHARE * self.size

    @property
    def is_over(self) -> bool:
        return len(self.ended) == self.size or self.has_failed

    def groups(self) -> list[Group]:
        """Returns each prompt's episodes in their order, without those that failed."""
        groups = [Group(prompt, []) for prompt in self.request.prompts]
        for runner in sorted(self.ended, key=_position):
            if runner.episode:
                groups[runner.row].episodes.append(runner.episode)
        return groups


@dataclass(frozen=True)
class _LockstepTurn:
    submission: int
    runners: list[EpisodeRunner]  # In the order of their requests.


class EpisodeScheduler:
    """Runs up to `workflow.concurrency` episodes at a time.

    The last bits of a completion depend on what it is batched with. So where a run is to be repeatable, all episodes
    take their turns in lockstep. Otherwise each goes on as soon as its own completion has ended.
    """

    def __init__(
        self, workflow_fn: WorkflowFn, spec: TrainingSpec, router: EngineRouter, chat: ChatRenderer, max_length: int
    ) -> None:
        self._context = WorkflowContext(workflow_fn, spec, chat, max_length)
        self._workflow = workflow_fn.workflow
        self._router = router
        engines_have_gpus = (spec.cluster.rollout or spec.cluster.trainer).gpus
        self._in_lockstep = not engines_have_gpus and not spec.rollout.max_staleness
        self._jobs: dict[RolloutRequest, _Job] = {}
        self._running: dict[EpisodeRunner, _Job] = {}
        self._lockstep_turn: _LockstepTurn | None = None
        self._submissions: dict[EpisodeRunner, int] = {}  # Outside lockstep, for those that wait for an engine.
        self._working_folder = ExitStack()

    def submit(self, request: RolloutRequest) -> None:
        self._jobs[request] = _Job(request)

    def poll(self, request: RolloutRequest) -> RolloutProgress:
        job = self._jobs[request]
        later_jobs = [] if self._in_lockstep else [other for other in self._jobs.values() if other is not job]
        if not self._running:  # The process has one working folder. It is the workflow's while any episode runs.
            self._working_folder.enter_context(chdir(self._context.workflow_fn.workdir))
        deadline = time.monotonic() + _POLL_SECONDS
        advanced = False
        self._poll_episodes([job, *later_jobs])
        while not job.is_over:
            if time.monotonic() > deadline:
                return RolloutProgress(None, advanced)
            advanced |= self._generate_in_lockstep(job) if self._in_lockstep else self._generate_freely()
            self._poll_episodes([job, *later_jobs])

        del self._jobs[request]
        self._report_failures(job)
        if later_jobs:
            self._work_ahead(later_jobs)
        if not self._running:
            self._working_folder.close()
        return RolloutProgress(job.groups())

    def close(self) -> None:
        for runner in self._running:
            runner.abort()
        self._running.clear()
        self._jobs.clear()
        self._context.close()
        self._working_folder.close()

    def _poll_episodes(self, jobs: list[_Job]) -> None:
        """Takes up what the episodes have asked for or returned, and starts new ones where there is room."""
        self._context.wakeup.clear()
        for runner, job in list(self._running.items()):
            runner.poll()
            if runner.is_over:
                del self._running[runner]
                job.ended.append(runner)
                job.num_failed += runner.episode is None
        for job in jobs:
            while job.not_started and not job.has_failed and len(self._running) < self._workflow.concurrency:
                row, number = job.not_started.popleft()
                self._running[EpisodeRunner(self._context, job.request, row, number)] = job

    def _generate_in_lockstep(self, job: _Job) -> bool:
        """Generates one turn of all episodes, once all have asked for it. Returns whether the run has advanced."""
        if not self._lockstep_turn:
            runners = list(self._running)  # They are by row, as they were started.
            if not all(runner.request for runner in runners):
                return self._wait_for_workflows()
            rows = groupby(runners, lambda runner: runner.row)
            groups = [[runner.request for runner in row if runner.request] for _, row in rows]
            self._lockstep_turn = _LockstepTurn(self._router.submit(groups, job.request.rotation), runners)
        turn = self._lockstep_turn
        advanced = self._router.poll([turn.submission], _POLL_SECONDS)
        completions = self._router.take(turn.submission)
        if completions is None:
            return advanced
        self._lockstep_turn = None
        for runner, completion in zip(turn.runners, chain.from_iterable(completions), strict=True):
            runner.deliver(completion)
        return True

    def _generate_freely(self) -> bool:
        """Submits each episode's request, and delivers each completion. Returns whether the run has advanced."""
        self._submit_each_request()
        if not self._submissions:
            return self._wait_for_workflows()
        advanced = self._router.poll(set(self._submissions.values()), _ENGINE_WAIT_SECONDS, wait_for_all=False)
        for runner, submission in list(self._submissions.items()):
            if (completions := self._router.take(submission)) is not None:
                del self._submissions[runner]
                runner.deliver(completions[0][0])
        return advanced

    def _submit_each_request(self) -> None:
        for runner in self._running:
            if runner.request and runner not in self._submissions:
                self._submissions[runner] = self._router.submit([[runner.request]])

    def _wait_for_workflows(self) -> bool:
        """Waits a moment for the user's code. That counts as progress, since the code has a time-out of its own."""
        self._context.wakeup.wait(_POLL_SECONDS)
        return True

    def _work_ahead(self, jobs: list[_Job]) -> None:
        """Leaves the engines a turn of each later episode, to work on while the trainer learns."""
        deadline = time.monotonic() + _WORK_AHEAD_SECONDS
        while not all(runner.request for runner in self._running) and time.monotonic() < deadline:
            self._wait_for_workflows()
            self._poll_episodes(jobs)
        self._submit_each_request()
        self._router.flush()

    def _report_failures(self, job: _Job) -> None:
        """Logs the episodes that failed or needed a retry, or raises if too many failed."""
        name = self._workflow.name
        with_errors = sorted((runner for runner in job.ended if runner.errors), key=_position)
        failed = [runner for runner in with_errors if not runner.episode]
        retried = [runner for runner in with_errors if runner.episode]
        if job.has_failed:
            error = failed[0].errors[-1]
            summary = f"the workflow {name} failed on {len(failed)} of {job.size} episodes"
            if isinstance(error, UserError):
                raise UserError(one_line(f"spec.workflow: {summary}: {error}"))
            raise RetryableError(one_line(f"{summary}: {type(error).__name__}: {error}")) from error
        traced_types: set[type] = set()
        for runner in failed:
            error = runner.errors[-1]
            log.warning(
                "An episode of %s is left out, since %s failed on it: %s",
                runner.prompt.where,
                name,
                one_line(f"{type(error).__name__}: {error}", 400),
                exc_info=None if type(error) in traced_types else error,
            )
            traced_types.add(type(error))
        if retried:
            log.warning(
                "%s needed a retry for %d of %d episodes; the first is of %s",
                name,
                len(retried),
                job.size,
                retried[0].prompt.where,
                exc_info=retried[0].errors[0],
            )


def _position(runner: EpisodeRunner) -> tuple[int, int]:
    return runner.row, runner.number
