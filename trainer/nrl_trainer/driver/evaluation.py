"""Measures the weights on the held-out sets."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from nrl_api.spec.data import EvalSet
from nrl_api.spec.root import TrainingSpec
from nrl_trainer.actors.train_group import UpdateResult
from nrl_trainer.backends.protocol import PassAborted
from nrl_trainer.data.dataset import DataSets
from nrl_trainer.driver.learner import Learner
from nrl_trainer.driver.pass_supervisor import PassSupervisor
from nrl_trainer.driver.watchdog import Watchdog
from nrl_trainer.experience import Example
from nrl_trainer.metrics import definitions
from nrl_trainer.metrics.stopwatch import Stopwatch
from nrl_trainer.rollout.manager import RolloutManager
from nrl_trainer.rollout.single_turn import RolloutRequest

_AT_ONCE = 1024  # Replies or rows. Between two such parts the run can stop, and memory stays bounded.


def even_parts(count: int, most: int) -> Iterator[tuple[int, int]]:
    """A small last part would fail the run on one bad row, since errors are tolerated as a share of each."""
    parts = math.ceil(count / most)
    return pairwise(count * at // parts for at in range(parts + 1))


@dataclass
class Evaluator:
    spec: TrainingSpec
    data: DataSets
    explorer: RolloutManager | None
    learner: Learner | None
    watch: Watchdog
    busy: bool = False  # While the ranks work for it. Stays true after a failure.

    def evaluate(self, step: int) -> dict[str, float]:
        found: dict[str, float] = {}
        for held_out in self.spec.data.eval or ():
            clock = Stopwatch(self.watch, f"the evaluation of step {step} on {held_out.name}")
            results = self._sampled(held_out, step, clock) if self.explorer else self._studied(held_out, clock)
            found |= {f"eval/{held_out.name}/{name}": value for name, value in results.items()}
        if self.explorer:
            self.explorer.engines.make_way()
        return found

    def _sampled(self, held_out: EvalSet, step: int, clock: Stopwatch) -> dict[str, float]:
        """Each evaluation has the same seeds, so that less of a change is luck."""
        assert self.explorer
        rows = self.data.eval_prompts[held_out.name]
        samples = held_out.samples or 1
        groups = []
        for start, end in even_parts(len(rows), max(1, _AT_ONCE // samples)):
            prompts = rows.take(start, end - start)
            seed = (self.spec.training.seed, "eval", start)
            groups += self.explorer.measure(RolloutRequest(prompts, samples, seed, held_out.temperature), step, clock)
        return definitions.evaluation_metrics(groups, len(rows), held_out, self.spec)

    def _studied(self, held_out: EvalSet, clock: Stopwatch) -> dict[str, float]:
        rows = self.data.eval_examples[held_out.name]
        sums = Counter[str]()
        total = 0
        by_token = self.spec.algorithm.name == "sft" and self.spec.algorithm.aggregation == "token-mean"
        for start in range(0, len(rows), size := min(_AT_ONCE, 4 * self.spec.training.batch_size)):
            self.watch.check()
            examples = rows.take(start, min(size, len(rows) - start))
            with clock.phase("score"):
                update = self._measure(examples)
            weight = sum(each.samples[0].completion.num_loss_tokens for each in examples) if by_token else len(examples)
            sums.update({name: weight * value for name, value in ({"loss": update.loss} | update.means).items()})
            total += weight
        return {name: value / total for name, value in sums.items()}

    def _measure(self, examples: Sequence[Example]) -> UpdateResult:
        """A stop gives it up at the next micro-batch, since it is due again on resuming."""
        assert self.learner
        self.busy = True
        try:
            update = self.learner.observed_by(PassSupervisor(self.watch)).study(examples, rate=None)
        except PassAborted:
            self.busy = False
            self.watch.interrupt()
        self.busy = False
        return update
