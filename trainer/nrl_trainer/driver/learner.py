"""Applies the algorithm to a batch: it has the advantages computed, and runs each update on the train workers.

The advantages are computed in `algorithms/training_batch.py`, and the loss in `algorithms/objectives.py`.
"""

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.actors.train_group import PassObserver, TrainGroup, UpdateResult
from nrl_trainer.algorithms import aggregation, lr_schedule, mini_batches
from nrl_trainer.algorithms.importance import ImportanceSampling
from nrl_trainer.algorithms.objectives import (
    DpoObjective,
    PolicyGradientObjective,
    RewardModelObjective,
    SftObjective,
    TrainingSample,
    ValueObjective,
    scored_at_end,
)
from nrl_trainer.algorithms.registry import AlgorithmFn, AlgorithmFns
from nrl_trainer.algorithms.training_batch import (
    EpisodeSamples,
    ModelRole,
    TrainingBatch,
    build_training_batch,
    with_loss_weights,
)
from nrl_trainer.checkpointing.train_state import TrainState
from nrl_trainer.experience import Example, Group, LengthLimit
from nrl_trainer.metrics import definitions
from nrl_trainer.samples import derive_seed

_MAX_SKIPPED_STEPS = 3
_TOKEN_MEAN = AlgorithmFn("token-mean", aggregation.token_mean)
_CRITIC_METRIC_NAMES = {"value": "value", "loss": "valueLoss", "gradNorm": "valueGradNorm"}


@dataclass(frozen=True)
class StepResult:
    """A step's metrics, and how many of its updates changed each model."""

    metrics: dict[str, float]
    policy_updates: int = 0
    critic_updates: int | None = None  # None if the step did not train a critic.
    advantages: Sequence[float] = ()  # In RL, the mean of each episode.


@dataclass(frozen=True)
class Learner:
    """The algorithm, as the driver runs it."""

    spec: TrainingSpec
    algorithm_fns: AlgorithmFns
    train_group: TrainGroup
    length_limit: LengthLimit
    total_steps: int  # With the warm-up's.
    # For each model, the last steps in a row of which every update was skipped. Copies of this learner share it.
    skipped_steps: Counter[ModelRole] = field(default_factory=Counter)

    def observed_by(self, observer: PassObserver) -> "Learner":
        """Returns a copy whose passes the observer follows, and may abort."""
        return replace(self, train_group=replace(self.train_group, observer=observer))

    def train(self, groups: Sequence[Group], examples: Sequence[Example], state: TrainState) -> StepResult:
        """Takes the step after `state`."""
        warm_up = self.spec.warm_up
        training = self.spec.training
        warm_up_steps = self.spec.warm_up_steps
        step = state.step + 1 - warm_up_steps  # Counted from the end of the warm-up.
        critic_only_steps = self.spec.algorithm.critic.warm_up_steps  # The policy's schedule begins after them.
        scheduled_steps = self.total_steps - warm_up_steps - critic_only_steps
        lr = lr_schedule.learning_rate(training, max(1, step - critic_only_steps), scheduled_steps)
        if warm_up and step <= 0:
            lr = training.learning_rate if warm_up.learning_rate is None else warm_up.learning_rate
            samples = self._weighted(self._samples_of(examples), _TOKEN_MEAN)
            update = self.train_group.train_step(samples, SftObjective(), lr)
        elif not groups:
            update = self.supervised_update(examples, lr)
        else:
            # A group from a buffer has the limit of the run that sampled it.
            stored_limits = [group.limit for group in groups if group.limit and self.spec.mode == "learn"]
            limit = max(stored_limits, key=lambda stored: stored.tokens, default=self.length_limit)
            learner = replace(self, length_limit=limit)
            policy_lr = None if step <= critic_only_steps else lr
            return learner._policy_gradient_step(groups, examples, state.step, policy_lr)
        return StepResult(_mean_metrics([update], lr), self._count_applied([update], "policy"))

    def supervised_update(self, examples: Sequence[Example], lr: float | None) -> UpdateResult:
        """Runs one update of SFT, DPO or a reward model. Without `lr` it only measures the loss."""
        rows = self._samples_of(examples)
        if self.spec.algorithm.name == "sft":
            samples = self._weighted(rows, self.algorithm_fns.aggregation)
            return self.train_group.train_step(samples, SftObjective(self.algorithm_fns.loss), lr)
        sides = [side for chosen_and_rejected in rows for side in chosen_and_rejected]
        if self.spec.algorithm.trains_reward_model:
            samples = [replace(side, sample=scored_at_end(side.sample), loss_weight=1 / len(rows)) for side in sides]
            scoring_objective = RewardModelObjective(self.spec.algorithm, self.algorithm_fns.loss)
            return self.train_group.train_step(samples, scoring_objective, lr, unit_size=2)
        ref_logprobs = self.train_group.compute_logprobs([side.sample for side in sides], "reference", unit_size=2)
        samples = [
            replace(side, loss_weight=1 / len(rows), ref_logprobs=logprobs)
            for side, logprobs in zip(sides, ref_logprobs, strict=True)
        ]
        objective = DpoObjective(self.spec.algorithm, self.algorithm_fns.loss)
        return self.train_group.train_step(samples, objective, lr, unit_size=2)

    def policy_gradient_objective(self) -> PolicyGradientObjective:
        importance_sampling = ImportanceSampling.of(self.spec, self.train_group.config.precision)
        fns = self.algorithm_fns
        return PolicyGradientObjective(self.spec.algorithm, fns.loss, fns.kl, importance_sampling)

    def _policy_gradient_step(
        self, groups: Sequence[Group], examples: Sequence[Example], finished_steps: int, lr: float | None
    ) -> StepResult:
        """Computes the advantages, and updates the models on each mini-batch. Without `lr`, only the critic learns."""
        algorithm = self.spec.algorithm
        fns = self.algorithm_fns
        expert_rows = self._samples_of(examples)
        expert_weight = (algorithm.expert.weight or algorithm.expert.share) if algorithm.expert else 0
        compute_logprobs = self.train_group.compute_logprobs
        has_dropout = self.spec.model.has_dropout
        batch = build_training_batch(
            groups, algorithm, fns, self.length_limit, compute_logprobs, has_dropout=has_dropout
        )

        policy_episodes = self._with_sources(batch, groups) if self.spec.teachers else batch.policy

        policy_updates = []
        critic_updates = []
        for indices, expert_slice in self._mini_batches(batch, finished_steps):
            if batch.critic and indices:
                critic_updates.append(self._update_critic([batch.critic[index] for index in indices]))
            samples = self._weighted([policy_episodes[index] for index in indices], fns.aggregation, 1 - expert_weight)
            useful_samples = [sample for sample in samples if self._has_gradient(sample)]
            if not useful_samples:  # One forward pass still measures the log-prob gap.
                useful_samples = samples[:1] or [_zero_advantage_sample(groups)]
            useful_samples += self._weighted(expert_rows[expert_slice], _TOKEN_MEAN, expert_weight)
            policy_updates.append(self.train_group.train_step(useful_samples, self.policy_gradient_objective(), lr))

        num_policy_updates = 0 if lr is None else self._count_applied(policy_updates, "policy")
        metrics = _mean_metrics(policy_updates, 0 if lr is None else lr) | batch.metrics
        if not critic_updates:
            return StepResult(metrics, num_policy_updates, advantages=batch.mean_advantages)
        num_critic_updates = self._count_applied(critic_updates, "critic")
        critic_metrics = _mean_metrics(critic_updates, 0)
        metrics["skippedUpdates"] += critic_metrics["skippedUpdates"]
        for name, value in critic_metrics.items():
            if name in _CRITIC_METRIC_NAMES:
                metrics[_CRITIC_METRIC_NAMES[name]] = value
        return StepResult(metrics, num_policy_updates, num_critic_updates, batch.mean_advantages)

    def _update_critic(self, episodes: Sequence[EpisodeSamples]) -> UpdateResult:
        critic = self.spec.algorithm.critic
        samples = self._weighted(episodes, self.algorithm_fns.aggregation)
        objective = ValueObjective(critic.value_clip)
        return self.train_group.train_step(samples, objective, critic.learning_rate, role="critic")

    def _count_applied(self, updates: Sequence[UpdateResult], role: ModelRole) -> int:
        """Returns how many of a step's updates changed the model. Several steps in a row with none are a fault."""
        applied = sum(not update.skipped for update in updates)
        self.skipped_steps[role] = 0 if applied else self.skipped_steps[role] + 1
        if self.skipped_steps[role] >= _MAX_SKIPPED_STEPS:
            raise FloatingPointError(f"no gradient of the {role} was finite in {_MAX_SKIPPED_STEPS} steps in a row")
        return applied

    def _has_gradient(self, sample: TrainingSample) -> bool:
        """Whether the sample has an advantage, or the loss has a term that does not depend on one."""
        algorithm = self.spec.algorithm
        has_kl_loss = algorithm.kl.coefficient and not algorithm.kl.in_reward
        has_other_terms = algorithm.entropy_bonus or has_kl_loss or "loss" in algorithm.functions
        return bool(has_other_terms or sample.sample.completion.scores or sample.has_advantage)

    def _mini_batches(self, batch: TrainingBatch, finished_steps: int) -> Iterator[tuple[list[int], slice]]:
        """Yields, for each update, the indices of its episodes and its slice of the expert's rows."""
        updates = self.spec.algorithm.updates
        for epoch in range(updates.passes):
            generator = random.Random(derive_seed(self.spec.training.seed, "updates", finished_steps, epoch))
            if updates.mini_batch_size:
                by_mini_batch = mini_batches.of_whole_groups(batch.group_indices, updates.mini_batch_size, generator)
            else:
                by_mini_batch = mini_batches.of_episodes(len(batch.policy), updates.mini_batches, generator)
            for index, episode_indices in enumerate(by_mini_batch):
                yield episode_indices, slice(index, None, len(by_mini_batch))

    def _with_sources(self, batch: TrainingBatch, groups: Sequence[Group]) -> list[EpisodeSamples]:
        """Returns the batch's episodes with the names of their data sources, for each of which metrics are reported."""
        sources = [definitions.source_name(group.prompt.field, self.spec) for group in groups]
        return [
            tuple(replace(sample, source=sources[group_index]) for sample in samples)
            for samples, group_index in zip(batch.policy, batch.group_indices, strict=True)
        ]

    def _samples_of(self, examples: Sequence[Example]) -> list[EpisodeSamples]:
        rows = []
        for example in examples:
            source = definitions.source_name(example.field, self.spec)
            rows.append(tuple(TrainingSample(sample, source=source) for sample in example.samples))
        return rows

    def _weighted(
        self, episodes: Sequence[EpisodeSamples], aggregation_fn: AlgorithmFn, total_weight: float = 1
    ) -> list[TrainingSample]:
        return with_loss_weights(episodes, aggregation_fn, self.length_limit.tokens, total_weight)


def _zero_advantage_sample(groups: Sequence[Group]) -> TrainingSample:
    """Returns the batch's first sample, with no part in the loss."""
    sample = groups[0].episodes[0].samples[0]
    zeros = [0.0] * sample.completion.num_loss_tokens
    return TrainingSample(sample, advantages=0.0, ref_logprobs=zeros)


def _mean_metrics(updates: Sequence[UpdateResult], lr: float) -> dict[str, float]:
    """Returns each metric's mean over the updates in which it is finite."""
    finite_values: dict[str, list[float]] = {}
    for update in updates:
        for name, value in ({"loss": update.loss, "gradNorm": update.grad_norm} | update.means).items():
            if math.isfinite(value):
                finite_values.setdefault(name, []).append(value)
    means = {name: fmean(values) for name, values in finite_values.items()}
    return means | {"learningRate": lr, "skippedUpdates": sum(update.skipped for update in updates)}
