"""What a step learns from: demonstrations, or groups from the engines or from a buffer."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from nrl_api.spec.root import TrainingSpec
from nrl_trainer.buffers.opening import require_comparable
from nrl_trainer.driver.state import TrainState
from nrl_trainer.experience import Episode, Example, Group
from nrl_trainer.metrics import definitions
from nrl_trainer.metrics.stopwatch import Stopwatch
from nrl_trainer.preflight.run_inputs import RunInputs
from nrl_trainer.rollout.manager import RolloutManager

log = logging.getLogger(__name__)
_POLL_SECONDS = 1


@dataclass(frozen=True)
class Batch:
    cursor: int  # After it.
    groups: list[Group] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)  # Beside groups, they are the expert's.
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        """Of prompts and replies."""
        rows: list[Episode | Example] = [*(each for group in self.groups for each in group.episodes), *self.examples]
        return sum(len(sample) for row in rows for sample in row.samples)


@dataclass(frozen=True)
class Batches:
    spec: TrainingSpec
    inputs: RunInputs
    explorer: RolloutManager | None
    while_starved: Callable[[], None]

    def take(self, position: TrainState, clock: Stopwatch) -> Batch:
        """Changes nothing that a checkpoint holds, so a stop may come at any time."""
        spec = self.spec
        data = self.inputs.data
        size = self.spec.training.batch_size
        if spec.warm_up and data.warm_up and position.step < spec.warm_up.steps:
            rows = data.warm_up
            size = spec.warm_up.batch_size or size
        elif data.examples:
            rows = data.examples
        else:
            return self._experience(position, clock)
        with clock.phase("read"):
            return Batch(position.cursor + size, examples=rows.take(position.cursor, size))

    def _experience(self, position: TrainState, clock: Stopwatch) -> Batch:
        algorithm = self.spec.algorithm
        size = self.spec.training.batch_size
        keeps = self.inputs.algorithm_fns.sampling
        drawn: list[Group] = []
        kept: list[Group] = []
        rounds = 0
        while len(kept) < size and rounds < (1 if algorithm.sampling == "all" else algorithm.max_rounds):
            groups = self._draw(position.cursor + rounds * size, position.step, clock)
            kept += [g for g in groups if keeps(rewards=g.rewards, completions=[each.text for each in g.episodes])]
            drawn = drawn + groups
            rounds = rounds + 1
        found = definitions.group_metrics(drawn, self.spec)
        if self.spec.mode != "learn":
            found |= definitions.error_metrics(drawn, rounds * size * algorithm.group_size)
        if self.spec.mode == "train":
            found["staleness"] = position.step - min(each.weight_version for g in drawn for each in g.episodes)
        if algorithm.sampling != "all":
            found["keptShare"] = len(kept) / len(drawn)
            if len(kept) < size:
                log.warning("spec.algorithm.sampling kept only %d groups of %d rounds", len(kept), rounds)
        chosen = (kept or drawn)[:size]
        return Batch(position.cursor + rounds * size, chosen, self._expert(position, chosen), found)

    def _draw(self, cursor: int, step: int, clock: Stopwatch) -> list[Group]:
        if self.explorer and (prompts := self.inputs.data.prompts):
            return self.explorer.draw(prompts, cursor, step if self.spec.learns else 0, self.inputs.total_steps, clock)
        assert self.inputs.buffer, "the mode learn needs one"
        with clock.phase("read"):
            while (groups := self.inputs.buffer.take(cursor, self.spec.training.batch_size)) is None:
                self.while_starved()
                time.sleep(_POLL_SECONDS)
        require_comparable(groups, self.spec.algorithm)
        return groups

    def _expert(self, position: TrainState, groups: list[Group]) -> list[Example]:
        expert = self.spec.algorithm.expert
        rows = self.inputs.data.expert
        if not expert or not rows:
            return []
        replies = sum(len(group.episodes) for group in groups)
        return rows.take(position.expert_cursor, max(1, round(replies * expert.share / (1 - expert.share))))
