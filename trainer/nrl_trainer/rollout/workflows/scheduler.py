"""The sampler of a run with a workflow. The main thread carries the episodes' requests to the engines."""

import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, chdir
from itertools import count, groupby, product
from typing import TYPE_CHECKING

from nrl_api.causes import RetryableError
from nrl_api.errors import UserError, one_line
from nrl_api.spec.root import TrainingSpec
from nrl_trainer.data.chat.renderer import ChatRenderer
from nrl_trainer.experience import Group
from nrl_trainer.rollout.workflows.context import WorkflowContext
from nrl_trainer.rollout.workflows.episode_runner import EpisodeRunner
from nrl_trainer.rollout.workflows.function import WorkflowFn

if TYPE_CHECKING:  # They import Ray, which the checks of a manifest do without.
    from nrl_trainer.rollout.router import EngineRouter
    from nrl_trainer.rollout.single_turn import RolloutRequest

log = logging.getLogger(__name__)
_TOLERATED_SHARE = 0.5
_LOOK_SECONDS = 0.1
_LINGER_SECONDS = 0.5


class _Job:
    def __init__(self, order: "RolloutRequest") -> None:
        self.order = order
        self.size = len(order.prompts) * order.size
        self.waiting = deque(product(range(len(order.prompts)), range(order.size)))  # Each a row and an episode.
        self.ended: list[EpisodeRunner] = []
        self.failed = 0

    @property
    def has_failed(self) -> bool:
        return self.failed > _TOLERATED_SHARE * self.size


class EpisodeScheduler:
    def __init__(
        self, program: WorkflowFn, spec: TrainingSpec, rollouts: "EngineRouter", chat: ChatRenderer, max_length: int
    ) -> None:
        self._stage = WorkflowContext(program, spec, chat, max_length)
        self._workflow = program.workflow
        self._rollouts = rollouts
        # The last bits of a reply depend on what it is batched with. Where a run is to be repeatable, all episodes
        # take their turns together, so that this does not depend on timing.
        self._in_step = not (spec.cluster.rollout or spec.cluster.trainer).gpus and not spec.rollout.max_staleness
        self._jobs: dict[int, _Job] = {}
        self._running: dict[EpisodeRunner, _Job] = {}
        self._sent: dict[EpisodeRunner, int] = {}
        self._tickets = count(1)
        self._folder = ExitStack()

    def submit(self, order: "RolloutRequest") -> int:
        ticket = next(self._tickets)
        self._jobs[ticket] = _Job(order)
        return ticket

    def collect(self, ticket: int, meanwhile: Callable[[bool], None]) -> list[Group]:
        job = self._jobs.pop(ticket)
        advanced = False
        looked_at = time.monotonic()
        jobs = [job] if self._in_step else [job, *self._jobs.values()]
        if not self._running:  # The process has one working folder. It is the workflow's while any episode runs.
            self._folder.enter_context(chdir(self._stage.program.workdir))
        self._tend(jobs)
        while len(job.ended) < job.size and not job.has_failed:
            advanced |= self._step(job, meanwhile) if self._in_step else self._flow()
            if time.monotonic() - looked_at > _LOOK_SECONDS:
                meanwhile(advanced)
                advanced = False
                looked_at = time.monotonic()
            self._tend(jobs)
        self._report(job)
        self._work_ahead(jobs[1:])
        if not self._running:
            self._folder.close()
        episodes = {(play.row, play.number): play.episode for play in job.ended}
        return [
            Group(prompt, [episode for number in range(job.order.size) if (episode := episodes[row, number])])
            for row, prompt in enumerate(job.order.prompts)
        ]

    def close(self) -> None:
        for play in self._running:
            play.abandon()
        self._running.clear()
        self._jobs.clear()
        self._stage.close()
        self._folder.close()

    def _tend(self, jobs: list[_Job]) -> None:
        """Takes up what the episodes have asked or returned, and starts others where there is room."""
        self._stage.wake.clear()
        for play, job in list(self._running.items()):
            play.poll()
            if play.over:
                del self._running[play]
                job.ended.append(play)
                job.failed += not play.episode
        for job in jobs:
            while job.waiting and not job.has_failed and len(self._running) < self._workflow.concurrency:
                self._running[EpisodeRunner(self._stage, job.order, *job.waiting.popleft())] = job

    def _step(self, job: _Job, meanwhile: Callable[[bool], None]) -> bool:
        """One turn of all episodes, once all have asked."""
        plays = list(self._running)  # By row, as they were started.
        if not all(play.request for play in plays):
            return self._wait()
        rows = groupby(plays, lambda play: play.row)
        groups = [[play.request for play in row if play.request] for _, row in rows]
        batch = self._rollouts.new_batch()
        self._rollouts.submit(batch, groups, job.order.turn)
        replies = [reply for group in self._rollouts.collect(batch, meanwhile) for reply in group]
        for play, reply in zip(plays, replies, strict=True):
            play.hear(reply)
        return True

    def _flow(self) -> bool:
        """Each episode goes on as soon as its own reply has ended. Returns whether the run has advanced."""
        self._send()
        if not self._sent:
            return self._wait()
        replies = self._rollouts.receive()
        for play in [play for play, key in self._sent.items() if key in replies]:
            play.hear(replies[self._sent.pop(play)])
        return bool(replies)

    def _send(self) -> None:
        for play in self._running:
            if play.request and play not in self._sent:
                self._sent[play] = self._rollouts.send(play.request)

    def _wait(self) -> bool:
        """For the user's code. That is no stall, since it has a time-out of its own."""
        self._stage.wake.wait(_LOOK_SECONDS)
        return True

    def _work_ahead(self, jobs: list[_Job]) -> None:
        """Leaves the engines a turn of each later episode, to work on while the trainer learns."""
        if jobs:
            deadline = time.monotonic() + _LINGER_SECONDS
            while not all(play.request for play in self._running) and time.monotonic() < deadline:
                self._wait()
                self._tend(jobs)
            self._send()
            self._rollouts.flush()

    def _report(self, job: _Job) -> None:
        name = self._workflow.name
        troubled = sorted((play for play in job.ended if play.errors), key=lambda play: (play.row, play.number))
        failed, mended = ([play for play in troubled if bool(play.episode) is whole] for whole in (False, True))
        if job.has_failed:
            error = failed[0].errors[-1]
            summary = f"the workflow {name} failed on {len(failed)} of {job.size} episodes"
            if isinstance(error, UserError):
                raise UserError(one_line(f"spec.workflow: {summary}: {error}"))
            raise RetryableError(one_line(f"{summary}: {type(error).__name__}: {error}")) from error
        shown: set[type] = set()
        for play in failed:
            error = play.errors[-1]
            what = one_line(f"{type(error).__name__}: {error}", 400)
            traced = type(error) not in shown
            line = "An episode of %s is left out, since %s failed on it: %s"
            log.warning(line, play.prompt.where, name, what, exc_info=error if traced else None)
            shown.add(type(error))
        if mended:
            line = "%s needed a retry for %d of %d episodes; the first is of %s"
            log.warning(line, name, len(mended), job.size, mended[0].prompt.where, exc_info=mended[0].errors[0])
