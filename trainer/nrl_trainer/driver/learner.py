"""Applies the algorithm to a batch."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from nrl_api.spec.root import TrainingSpec
from nrl_trainer.actors.train_group import PassObserver, TrainGroup, UpdateResult
from nrl_trainer.algorithms import aggregation, lr_schedule, training_batch
from nrl_trainer.algorithms.importance import ImportanceSampling
from nrl_trainer.algorithms.objectives import (
    DpoObjective,
    PolicyGradientObjective,
    SftObjective,
    TrainingSample,
    ValueObjective,
)
from nrl_trainer.algorithms.registry import AlgorithmFn, AlgorithmFns
from nrl_trainer.algorithms.training_batch import EpisodeSamples, ModelRole
from nrl_trainer.driver.state import TrainState
from nrl_trainer.experience import Example, Group, LengthLimit
from nrl_trainer.metrics import definitions
from nrl_trainer.samples import derive_seed

_MAX_SKIPPED_STEPS = 3
_TOKEN_MEAN = AlgorithmFn("token-mean", aggregation.token_mean)


@dataclass(frozen=True)
class Learner:
    spec: TrainingSpec
    parts: AlgorithmFns
    policy: TrainGroup
    limit: LengthLimit
    steps: int  # With the warm-up's.
    # For each model, the last steps in a row of which every update was skipped. Copies of this learner share it.
    skipped_steps: Counter[ModelRole] = field(default_factory=Counter)

    def observed_by(self, observer: PassObserver) -> "Learner":
        return replace(self, policy=replace(self.policy, observer=observer))

    def learn(self, groups: Sequence[Group], examples: Sequence[Example], position: TrainState) -> dict[str, float]:
        """Takes the step after `position`, and counts its updates there once all have been applied."""
        warm_up = self.spec.warm_up
        training = self.spec.training
        before = warm_up.steps if warm_up else 0
        step = position.step + 1 - before
        idle = self.spec.algorithm.critic.warm_up_steps  # The policy's schedule begins with its first update.
        rate = lr_schedule.learning_rate(training, step - idle, self.steps - before - idle)
        if warm_up and step <= 0:
            rate = training.learning_rate if warm_up.learning_rate is None else warm_up.learning_rate
            update = self.policy.learn(self._weighed(self._units(examples), _TOKEN_MEAN), SftObjective(), rate)
        elif not groups:
            update = self.study(examples, rate)
        else:
            return replace(self, limit=groups[0].limit or self.limit)._reinforce(groups, examples, position, step, rate)
        position.updates += self._count_applied([update], "policy")
        return _summary([update], rate)

    def study(self, examples: Sequence[Example], rate: float | None) -> UpdateResult:
        """SFT or DPO. Without a `rate` it only measures."""
        units = self._units(examples)
        if self.spec.algorithm.name == "sft":
            return self.policy.learn(self._weighed(units, self.parts.aggregation), SftObjective(self.parts.loss), rate)
        sides = [lesson for unit in units for lesson in unit]
        reference = self.policy.read([side.sample for side in sides], "reference", together=2)
        pairs = [
            replace(side, loss_weight=1 / len(units), ref_logprobs=r) for side, r in zip(sides, reference, strict=True)
        ]
        return self.policy.learn(pairs, DpoObjective(self.spec.algorithm, self.parts.loss), rate, together=2)

    def _reinforce(
        self, groups: Sequence[Group], examples: Sequence[Example], position: TrainState, step: int, rate: float
    ) -> dict[str, float]:
        algorithm = self.spec.algorithm
        shown = self._units(examples)
        course = training_batch.build_training_batch(groups, algorithm, self.parts, self.limit, self.policy.read)
        expert = (algorithm.expert.weight or algorithm.expert.share) if algorithm.expert else 0
        waiting = step <= algorithm.critic.warm_up_steps
        # Where nothing else is left, one lesson still runs, so that the log-prob gap is measured.
        idle = TrainingSample(
            sample := groups[0].episodes[0].samples[0], advantages=[0.0] * sample.completion.num_loss_tokens
        )
        updates = []
        valuations = []
        for chosen, share in self._mini_batches(len(course.policy), position.step):
            if critic := [course.critic[at] for at in chosen if course.critic]:
                taught = self._weighed(critic, self.parts.aggregation)
                valuation = ValueObjective(algorithm.critic.value_clip)
                valuations.append(self.policy.learn(taught, valuation, algorithm.critic.learning_rate, which="critic"))
            taught = self._weighed([course.policy[at] for at in chosen], self.parts.aggregation, 1 - expert)
            taught = list(filter(self._teaches, taught)) or taught[:1] or [replace(idle, ref_logprobs=idle.advantages)]
            taught += self._weighed(shown[share], _TOKEN_MEAN, expert)
            updates.append(self.policy.learn(taught, self.reinforcement(), None if waiting else rate))
        position.updates += 0 if waiting else self._count_applied(updates, "policy")
        found = _summary(updates, 0 if waiting else rate) | course.metrics
        if valuations:
            position.critic_updates = (position.critic_updates or 0) + self._count_applied(valuations, "critic")
            critic_found = _summary(valuations, 0)
            found["skippedUpdates"] += critic_found["skippedUpdates"]
            renamed = {"value": "value", "loss": "valueLoss", "gradNorm": "valueGradNorm"}
            found |= {renamed[name]: value for name, value in critic_found.items() if name in renamed}
        return found

    def reinforcement(self) -> PolicyGradientObjective:
        importance_sampling = ImportanceSampling.of(self.spec, self.policy.config.precision)
        return PolicyGradientObjective(self.spec.algorithm, self.parts.loss, self.parts.kl, importance_sampling)

    def _count_applied(self, updates: Sequence[UpdateResult], which: ModelRole) -> int:
        """How many of a step's updates changed the model. One bad batch passes, but several in a row are a fault."""
        applied = sum(not update.skipped for update in updates)
        self.skipped_steps[which] = 0 if applied else self.skipped_steps[which] + 1
        if self.skipped_steps[which] >= _MAX_SKIPPED_STEPS:
            raise FloatingPointError(f"no gradient of the {which} was finite in {_MAX_SKIPPED_STEPS} steps in a row")
        return applied

    def _teaches(self, lesson: TrainingSample) -> bool:
        """Without an advantage a reply adds only to the counts, unless some term does not depend on that."""
        algorithm = self.spec.algorithm
        others = algorithm.entropy_bonus or (algorithm.kl.coefficient and not algorithm.kl.in_reward)
        return bool(others or "loss" in algorithm.functions or any(lesson.advantages or ()))

    def _mini_batches(self, count: int, step: int) -> Iterator[tuple[list[int], slice]]:
        """The episodes of each update, and its share of the expert's rows."""
        updates = self.spec.algorithm.updates
        parts = max(1, min(updates.mini_batches, count))
        for turn in range(updates.passes):
            order = random.Random(derive_seed(self.spec.training.seed, "updates", step, turn)).sample(
                range(count), count
            )
            yield from ((sorted(order[part::parts]), slice(part, None, parts)) for part in range(parts))

    def _units(self, examples: Sequence[Example]) -> list[EpisodeSamples]:
        return [
            tuple(
                TrainingSample(sample, source=definitions.source_name(example.field, self.spec))
                for sample in example.samples
            )
            for example in examples
        ]

    def _weighed(self, units: Sequence[EpisodeSamples], by: AlgorithmFn, share: float = 1) -> list[TrainingSample]:
        return training_batch.with_loss_weights(units, by, self.limit.tokens, share)


def _summary(updates: Sequence[UpdateResult], rate: float) -> dict[str, float]:
    """Each metric's mean over the updates in which it is finite."""
    columns: dict[str, list[float]] = {}
    for update in updates:
        for name, value in ({"loss": update.loss, "gradNorm": update.grad_norm} | update.means).items():
            if math.isfinite(value):
                columns.setdefault(name, []).append(value)
    means = {name: fmean(values) for name, values in columns.items()}
    return means | {"learningRate": rate, "skippedUpdates": sum(update.skipped for update in updates)}
