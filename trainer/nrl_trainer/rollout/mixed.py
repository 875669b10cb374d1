"""The sampler of a run with a workflow or an environment, in which other data sets may take a single turn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.experience import Group
from nrl_trainer.rollout.sampler import FinishedGroup, RolloutProgress, RolloutRequest, Sampler, StreamProgress


@dataclass
class _Part:
    """The rows of a request that go to one sampler."""

    sampler: Sampler
    rows: list[int]
    request: RolloutRequest
    progress: RolloutProgress
    num_streamed: int = 0  # The groups that `poll_groups` has returned.

    @property
    def is_streaming(self) -> bool:
        return self.num_streamed < len(self.rows)


class MixedSampler:
    """Divides each request between two samplers, and returns its groups in the order of its prompts."""

    def __init__(self, spec: TrainingSpec, single_turn: Sampler, episodes: Sampler) -> None:
        self._spec = spec
        self._single_turn = single_turn
        self._episodes = episodes
        self._parts: dict[RolloutRequest, list[_Part]] = {}

    def submit(self, request: RolloutRequest) -> None:
        data_fields = {prompt.field for prompt in request.prompts}
        multi_turn_fields = set(filter(self._spec.workflow_field, data_fields))
        rows_by_sampler: dict[Sampler, list[int]] = {self._single_turn: [], self._episodes: []}
        for row, prompt in enumerate(request.prompts):
            rows_by_sampler[self._episodes if prompt.field in multi_turn_fields else self._single_turn].append(row)
        self._parts[request] = [
            _Part(
                sampler, rows, replace(request, prompts=[request.prompts[row] for row in rows]), RolloutProgress(None)
            )
            for sampler, rows in rows_by_sampler.items()
            if rows
        ]
        for part in self._parts[request]:
            part.sampler.submit(part.request)

    def poll(self, request: RolloutRequest) -> RolloutProgress:
        parts = self._parts[request]
        unfinished = [part for part in parts if part.progress.groups is None]
        if self._spec.episodes_run_in_lockstep:  # The engines must not batch the parts together.
            unfinished = unfinished[:1]
        for part in unfinished:
            part.progress = part.sampler.poll(part.request)
        if any(part.progress.groups is None for part in parts):
            return RolloutProgress(None, any(part.progress.advanced for part in unfinished))
        del self._parts[request]
        groups: dict[int, Group] = {}
        for part in parts:
            groups.update(zip(part.rows, part.progress.groups or (), strict=True))
        num_replays = sum(part.progress.num_replays for part in parts)
        return RolloutProgress([groups[row] for row in range(len(request.prompts))], num_replays=num_replays)

    def poll_groups(self, requests: Sequence[RolloutRequest], seconds: float) -> StreamProgress:
        owners = {part.request: (request, part) for request in requests for part in self._parts[request]}
        progresses = []
        for sampler in (self._single_turn, self._episodes):
            streaming = [part.request for _, part in owners.values() if part.sampler is sampler and part.is_streaming]
            if streaming:
                progresses.append(sampler.poll_groups(streaming, seconds))
        finished = []
        for of_part in (group for progress in progresses for group in progress.groups):
            request, part = owners[of_part.request]
            part.num_streamed += 1
            finished.append(FinishedGroup(request, part.rows[of_part.row], of_part.group))
        for request in requests:
            if not any(part.is_streaming for part in self._parts[request]):
                del self._parts[request]
        advanced = any(progress.advanced for progress in progresses)
        return StreamProgress(finished, advanced, sum(progress.num_replays for progress in progresses))

    def close(self) -> None:
        self._single_turn.close()
        self._episodes.close()
