"""An evaluation that the engines generate while the trainer takes further steps.

    begin ──> a chunk is generating ──collect──> generated ──score_next_chunk──> scored ──> recorded

The loop sends the engines no new weights while `needs_weights` holds, so every token is sampled with those of one step.
Nothing here is in a checkpoint. If an evaluation is lost, `StepSchedule.is_evaluation_overdue` has another step take
its place.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from nrl_api.spec.data import EvalSet
from nrl_trainer.experience import Group
from nrl_trainer.rewards.protocol import TrlTrainerState
from nrl_trainer.rollout.manager import RolloutManager
from nrl_trainer.rollout.sampler import RolloutRequest


@dataclass
class _Chunk:
    """Some of an evaluation set's rows, which the engines get at once."""

    eval_set: EvalSet
    request: RolloutRequest
    groups_by_row: dict[int, Group] = field(default_factory=dict)  # Those that have ended.


class BackgroundEvaluation:
    """The evaluation of one step's weights, which the engines must hold when it is made."""

    def __init__(self, step: int, requests: Iterator[tuple[EvalSet, RolloutRequest]], rollouts: RolloutManager) -> None:
        self.step = step
        # Whether the engines got newer weights before it had all of its completions, since all of them were replaced.
        self.is_abandoned = False
        # Both are by the name of each evaluation set.
        self.generated: dict[str, list[Group]] = defaultdict(list)
        self.scored: dict[str, list[Group]] = defaultdict(list)
        self._requests = requests
        self._rollouts = rollouts
        self._unscored: list[_Chunk] = []
        self._generating = self._submit_next_chunk()

    @property
    def is_generating(self) -> bool:
        return self._generating is not None

    @property
    def has_unscored_chunks(self) -> bool:
        return bool(self._unscored) and not self.is_abandoned

    @property
    def needs_weights(self) -> bool:
        """Whether the engines must keep the weights that they have."""
        return self.is_generating and not self.is_abandoned

    def collect(self, seconds: float) -> bool:
        """Waits up to `seconds` for groups to end. Returns whether any work has, so that the run is not stalled."""
        chunk = self._generating
        if not chunk:
            return False
        self.is_abandoned |= self._rollouts.weight_version != self.step
        progress = self._rollouts.poll_groups([chunk.request], seconds)
        chunk.groups_by_row |= {finished.row: finished.group for finished in progress.groups}
        if len(chunk.groups_by_row) == len(chunk.request.prompts):
            self._unscored.append(chunk)
            self._generating = None if self.is_abandoned else self._submit_next_chunk()
        return progress.advanced

    def score_next_chunk(self, state: TrlTrainerState) -> None:
        """Runs the rewards on the oldest of the chunks that have ended."""
        chunk = self._unscored.pop(0)
        groups = [group for _, group in sorted(chunk.groups_by_row.items())]
        self.generated[chunk.eval_set.name] += groups
        self.scored[chunk.eval_set.name] += self._rollouts.score(chunk.request, groups, state)

    def _submit_next_chunk(self) -> _Chunk | None:
        upcoming = next(self._requests, None)
        if upcoming is None:
            return None
        eval_set, request = upcoming
        chunk = _Chunk(eval_set, replace(request, streams=True))
        self._rollouts.submit(chunk.request)
        return chunk
