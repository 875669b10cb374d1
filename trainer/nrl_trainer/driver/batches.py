"""What a step learns from: demonstrations, or scored groups from the engines or from a buffer.

Nothing here changes the training state, so a stop may come at any time.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from nrl_api.schema.base import Json
from nrl_trainer.checkpointing.train_state import TrainState
from nrl_trainer.data.curriculum import CurriculumOrder
from nrl_trainer.data.position_order import PositionOrder
from nrl_trainer.experience import Example, Group, Prompt
from nrl_trainer.metrics import definitions
from nrl_trainer.preflight.run_inputs import RunInputs
from nrl_trainer.rollout.sampler import RolloutRequest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batch:
    """One step's data."""

    next_cursor: int  # Where in the data the next batch begins.
    groups: list[Group] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)  # If there are groups too, these are the expert's rows.
    metrics: dict[str, float] = field(default_factory=dict)
    generated: list[Group] = field(default_factory=list)  # All that the engines made for the step, before scoring.
    scored: list[Group] = field(default_factory=list)  # Also those that `algorithm.sampling` has left out.
    next_curriculum: Json | None = None  # The state of `data.curriculum` after this batch.
    passed_over: list[int] | None = None  # The state of `PositionOrder` after it.

    @property
    def tokens(self) -> int:
        """The number of tokens in all prompts and completions."""
        samples = [sample for group in self.groups for episode in group.episodes for sample in episode.samples]
        samples += [sample for example in self.examples for sample in example.samples]
        return sum(map(len, samples))


def read_demonstrations(inputs: RunInputs, state: TrainState) -> Batch:
    """Returns the batch of the step after `state`, for the warm-up, SFT or DPO."""
    warm_up = inputs.spec.warm_up
    batch_size = inputs.spec.training.batch_size
    rows = inputs.data.examples
    if warm_up and inputs.data.warm_up and state.step < warm_up.steps:
        rows = inputs.data.warm_up
        batch_size = warm_up.batch_size or batch_size
    assert rows, "the step is supervised"
    return Batch(state.cursor + batch_size, examples=rows.take(state.cursor, batch_size))


class BatchBuilder:
    """Fills the batch of the step after `state` with the groups that `algorithm.sampling` keeps, in rounds."""

    def __init__(self, inputs: RunInputs, state: TrainState) -> None:
        self._inputs = inputs
        self._state = state
        self._spec = inputs.spec
        self._batch_size = inputs.spec.training.batch_size
        self._generated: list[Group] = []
        self._drawn: list[Group] = []
        self._kept: list[Group] = []
        self._rounds = 0
        self._order = PositionOrder(state.cursor, state.passed_over)
        self._curriculum: CurriculumOrder | None = None
        if inputs.spec.data.curriculum and inputs.data.prompts:
            self._curriculum = CurriculumOrder(inputs.spec, inputs.data.prompts, state.cursor, state.curriculum)

    @property
    def cursor(self) -> int:
        """Where in the data the next round begins."""
        return self._state.cursor + self._rounds * self._spec.round_size

    @property
    def needs_groups(self) -> bool:
        if not self._drawn:  # Also after a streamed round of nothing but errors.
            return True
        algorithm = self._spec.algorithm
        max_rounds = 1 if algorithm.sampling == "all" else algorithm.max_rounds
        return len(self._kept) < self._batch_size and self._rounds < max_rounds

    def next_request(self) -> RolloutRequest:
        """Returns the request for the next round, in a run that does not stream."""
        spec = self._spec
        return RolloutRequest(
            self.prompts_at(self.upcoming(spec.round_size)),
            spec.algorithm.group_size,
            seed=(spec.training.seed, self.cursor // spec.round_size + 1),
            min_group_size=spec.algorithm.min_group_size,
        )

    def upcoming(self, count: int) -> list[int]:
        """Returns the positions in the data of the next `count` prompts that no round has had."""
        return (self._curriculum or self._order).upcoming(count)

    def prompts_at(self, positions: Sequence[int]) -> list[Prompt]:
        prompts = self._inputs.data.prompts
        assert prompts, "the run generates"
        first = positions[0]
        if positions[-1] - first + 1 == len(positions):  # Rows in sequence are read and tokenized at once.
            return prompts.take(first, len(positions))
        return [prompts.take(position, 1)[0] for position in positions]

    def add(self, groups: list[Group], generated: Sequence[Group] = (), positions: Sequence[int] | None = None) -> None:
        """Takes one round's scored groups. If this run has generated them, it also takes them as they were before.

        Without `positions`, the round had the next prompts in their order.
        """
        positions = positions or self.upcoming(self._spec.round_size)
        self._generated += generated
        self._kept += filter(self._keeps, groups)
        self._drawn += groups
        self._rounds += 1
        if self._curriculum:
            self._curriculum.finish_round(groups, positions)
        else:
            self._order.remove(positions)

    def build(self) -> Batch:
        """Returns the batch. If no group was kept, it has the first that were drawn."""
        if self._spec.algorithm.sampling != "all" and len(self._kept) < self._batch_size:
            log.warning("spec.algorithm.sampling kept only %d groups of %d rounds", len(self._kept), self._rounds)
        groups = (self._kept or self._drawn)[: self._batch_size]
        groups = [
            replace(group, limit=group.limit or self._inputs.length_limit(group.prompt.field)) for group in groups
        ]
        examples = self._expert_examples(groups)
        curriculum = self._curriculum.state if self._curriculum else None
        passed_over = self._order.passed_over or None
        return Batch(
            self.cursor, groups, examples, self._metrics(), self._generated, self._drawn, curriculum, passed_over
        )

    def _keeps(self, group: Group) -> bool:
        """Whether `algorithm.sampling` keeps the group. One that has no rewards to go by is kept."""
        spec = self._spec
        label = spec.algorithm.filter_metric
        if spec.is_only_distilled(group.prompt.field) or group.lacks_reward(label, spec.reward_labels):
            return True
        rewards = group.rewards_by(label, "spec.algorithm.filterMetric")
        completions = [episode.text for episode in group.episodes]
        return bool(self._inputs.algorithm_fns.sampling(rewards=rewards, completions=completions))

    def _metrics(self) -> dict[str, float]:
        """Returns the metrics of all that was drawn, be it kept or not."""
        spec = self._spec
        metrics = definitions.group_metrics(self._drawn, spec)
        if spec.mode != "learn":
            num_sampled = self._rounds * spec.round_size * spec.algorithm.group_size
            metrics |= definitions.error_metrics(self._drawn, num_sampled)
        if spec.mode == "train":
            oldest_version = min(episode.weight_version for group in self._drawn for episode in group.episodes)
            metrics["staleness"] = self._state.step - oldest_version
        if spec.mode == "train" and spec.rollout.max_staleness:
            spans = [span for group in self._drawn for episode in group.episodes for span in episode.version_spans]
            lag = sum((self._state.step - span.version) * span.tokens for span in spans)
            metrics["meanStaleness"] = lag / max(1, sum(span.tokens for span in spans))
        if spec.algorithm.sampling != "all":
            metrics["keptShare"] = len(self._kept) / len(self._drawn)
        if self._curriculum:
            metrics["skippedRowShare"] = self._curriculum.skipped_share
        return metrics

    def _expert_examples(self, groups: list[Group]) -> list[Example]:
        """Returns as many of the expert's rows as make up `algorithm.expert.share` of the batch."""
        expert = self._spec.algorithm.expert
        rows = self._inputs.data.expert
        if not expert or not rows:
            return []
        num_episodes = sum(len(group.episodes) for group in groups)
        count = max(1, round(num_episodes * expert.share / (1 - expert.share)))
        return rows.take(self._state.expert_cursor, count)
