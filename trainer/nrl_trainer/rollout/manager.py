"""The engines and the rewards together: prompts go in, and scored groups come out."""

from collections.abc import Callable
from dataclasses import dataclass, field

from nrl_api.spec.root import TrainingSpec
from nrl_trainer.data.dataset import RowSource
from nrl_trainer.driver.watchdog import Watchdog
from nrl_trainer.experience import Group, Prompt
from nrl_trainer.metrics.stopwatch import Stopwatch
from nrl_trainer.rewards.protocol import TrainerState
from nrl_trainer.rewards.scorer import Scorer
from nrl_trainer.rollout.generators import Generators
from nrl_trainer.rollout.single_turn import RolloutRequest, Sampler
from nrl_trainer.samples import derive_seed


@dataclass
class RolloutManager:
    spec: TrainingSpec
    engines: Generators
    sampler: Sampler
    scorer: Scorer
    watch: Watchdog
    meanwhile: Callable[[], None] = lambda: None  # Called now and then while replies are awaited.
    trainer_state: Callable[[int], TrainerState] = TrainerState  # For the weights after that many steps.
    _queue: dict[int, tuple[RolloutRequest, int]] = field(default_factory=dict)  # With their tickets, by their cursors.

    def draw(
        self, prompts: RowSource[Prompt], cursor: int, version: int, last_step: int, clock: Stopwatch
    ) -> list[Group]:
        """The batch at `cursor`. Also asks for each later one that the engines' weights are fresh enough for."""
        training = self.spec.training
        rollout = self.spec.rollout
        with clock.phase("sync"):
            stale = version - self.engines.version > rollout.max_staleness
            self.engines.refresh(version, due=stale or version % rollout.weight_sync.every_steps == 0)
        with clock.phase("generate"):
            ahead = min(self.engines.version + 1 + rollout.max_staleness, last_step) - version
            for start in range(cursor, cursor + ahead * training.batch_size, training.batch_size):
                if start not in self._queue:
                    seed = (training.seed, start // training.batch_size + 1)
                    order = RolloutRequest(
                        prompts.take(start, training.batch_size), self.spec.algorithm.group_size, seed
                    )
                    self._queue[start] = order, self.sampler.submit(order)
            order, ticket = self._queue.pop(cursor)
            groups = self._collect(ticket, version, rollout.max_staleness)
        with clock.phase("score"):
            return self._score(order, groups, version, self.spec.algorithm.min_group_size)

    def measure(self, order: RolloutRequest, version: int, clock: Stopwatch) -> list[Group]:
        """With the newest weights."""
        with clock.phase("sync"):
            self.engines.refresh(version, due=True)
        with clock.phase("generate"):
            groups = self._collect(self.sampler.submit(order), version, staleness=0)
        with clock.phase("score"):
            return self._score(order, groups, version, at_least=1)

    def _collect(self, ticket: int, version: int, staleness: int) -> list[Group]:
        def wait(advanced: bool) -> None:
            if advanced:
                self.watch.advance()
            self.watch.check()
            self.meanwhile()
            self.engines.replenish(version)

        groups = self.sampler.collect(ticket, wait)
        oldest = min((episode.weight_version for group in groups for episode in group.episodes), default=version)
        if version - oldest > staleness:
            raise RuntimeError(f"an engine sampled after step {version} with the weights of step {oldest}")
        return groups

    def _score(self, order: RolloutRequest, groups: list[Group], version: int, at_least: int) -> list[Group]:
        """A reward that draws random numbers gets the same ones after a resume."""
        seed = derive_seed(*order.seed, "rewards") % 2**32
        with self.watch.interruptible():
            return self.scorer.score(groups, at_least=at_least, seed=seed, state=self.trainer_state(version))
