"""The episodes of one rollout request, and what is said of those that failed."""

import logging
from collections import Counter, deque
from dataclasses import dataclass
from itertools import product
from typing import Any

from nrl_api.causes import Cause, RetryableError
from nrl_api.errors import UserError, one_line
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.actors.calls import Handle
from nrl_trainer.experience import Group
from nrl_trainer.rollout.episodes.messages import EpisodeResult, EpisodeTask
from nrl_trainer.rollout.sampler import FinishedGroup, RolloutRequest
from nrl_trainer.rollout.workflows.function import title_of

log = logging.getLogger(__name__)
_TOLERATED_FAILURE_SHARE = 0.5
Position = tuple[int, int]  # An episode's row in its request, and its number within that row's group.


class RemoteWorkflowError(Exception):
    """Stands for an error in an episode worker, and holds its traceback as text."""


@dataclass(frozen=True)
class _EndedEpisode:
    task: EpisodeTask
    result: EpisodeResult


class EpisodeJob:
    """Tracks which episodes of a request have yet to start, and how the others have ended."""

    def __init__(self, request: RolloutRequest, spec: TrainingSpec) -> None:
        self.request = request
        self.num_replays = 0
        self._spec = spec
        self._size = len(request.prompts) * request.group_size
        self._results: dict[Position, EpisodeResult] = {}
        self._num_failed = 0
        self._num_ended: Counter[int] = Counter()  # By row.
        self._finished_rows: list[int] = []  # Those that `take_finished_groups` has yet to return.
        self.engine_of_row: dict[int, Handle[Any]] = {}
        self._rotation = request.rotation
        data_fields = {prompt.field for prompt in request.prompts}
        self._workflow_fields = {field: spec.workflow_field(field) or "" for field in data_fields}
        self.not_started: dict[str, deque[Position]] = {}  # By the field of each workflow.
        for row, number in product(range(len(request.prompts)), range(request.group_size)):
            workflow_field = self._workflow_fields[request.prompts[row].field]
            self.not_started.setdefault(workflow_field, deque()).append((row, number))

    @property
    def has_failed(self) -> bool:
        return self._num_failed > _TOLERATED_FAILURE_SHARE * self._size

    @property
    def is_over(self) -> bool:
        return len(self._results) == self._size or self.has_failed

    def task(self, position: Position) -> EpisodeTask:
        row, number = position
        request = self.request
        prompt = request.prompts[row]
        return EpisodeTask(
            prompt,
            self._workflow_fields[prompt.field],
            seed=(*request.seed, row, number),
            group=self._rotation + row,
            temperature=request.temperature,
            max_new_tokens=request.max_new_tokens or self._spec.rollout.max_new_tokens,
            eval_filter=request.eval_filter,
        )

    def record(self, position: Position, result: EpisodeResult) -> None:
        self._results[position] = result
        self._num_failed += result.episode is None
        self.num_replays += len(result.faults)
        row, _ = position
        self._num_ended[row] += 1
        if self._num_ended[row] == self.request.group_size:
            self._finished_rows.append(row)

    def take_finished_groups(self) -> list[FinishedGroup]:
        """Returns the groups whose last episode has ended since the last call."""
        rows = self._finished_rows
        self._finished_rows = []
        return [FinishedGroup(self.request, row, self._group(row)) for row in rows]

    def groups(self) -> list[Group]:
        """Returns each prompt's episodes in their order, without those that failed."""
        return [self._group(row) for row in range(len(self.request.prompts))]

    def report_failures(self) -> None:
        """Logs the episodes that failed, needed a retry or were replayed, or raises if too many failed."""
        troubled = [
            _EndedEpisode(self.task(position), result)
            for position, result in sorted(self._results.items())
            if result.errors or result.faults
        ]
        failed = [ended for ended in troubled if not ended.result.episode]
        if self.has_failed:
            self._raise_for(failed)
        self._log_left_out(failed)
        if retried := [ended for ended in troubled if ended.result.episode and ended.result.errors]:
            first = retried[0]
            log.warning(
                "The workflow needed a retry for %d of %d episodes; the first is of %s\n%s",
                len(retried),
                self._size,
                first.task.prompt.where,
                first.result.errors[0].traceback,
            )
        if replayed := [ended for ended in troubled if ended.result.faults]:
            first_fault = replayed[0].result.faults[0]
            log.warning("%d of %d episodes were replayed, the first since %s", len(replayed), self._size, first_fault)

    def _group(self, row: int) -> Group:
        results = (self._results[row, number] for number in range(self.request.group_size))
        return Group(self.request.prompts[row], [result.episode for result in results if result.episode])

    def _raise_for(self, failed: list[_EndedEpisode]) -> None:
        first = failed[0]
        error = first.result.errors[-1]
        summary = f"{self._title(first)} failed on {len(failed)} of {self._size} episodes"
        if error.is_user_error:
            raise UserError(one_line(f"spec.{first.task.workflow_field}: {summary}: {error.message}"))
        cause = Cause.POD_LOST if error.is_infrastructure_fault else Cause.EXCEPTION
        original = RemoteWorkflowError(f"\n{error.traceback}")
        raise RetryableError(one_line(f"{summary}: {error.summary}"), cause) from original

    def _log_left_out(self, failed: list[_EndedEpisode]) -> None:
        traced_types: set[str] = set()
        for ended in failed:
            error = ended.result.errors[-1]
            log.warning(
                "An episode of %s is left out, since %s failed on it: %s%s",
                ended.task.prompt.where,
                self._title(ended),
                one_line(error.summary, 400),
                "" if error.type_name in traced_types else f"\n{error.traceback}",
            )
            traced_types.add(error.type_name)

    def _title(self, ended: _EndedEpisode) -> str:
        return title_of(self._spec.workflows[ended.task.workflow_field])
