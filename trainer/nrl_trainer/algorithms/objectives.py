"""What the training workers minimize. An objective turns a micro-batch's outputs into its loss and its metrics.

Each sample carries its weight in the whole update, so the update's loss is the plain sum over micro-batches and ranks.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nrl_api.spec.algorithm import Algorithm
from nrl_trainer import arrays
from nrl_trainer.algorithms import distillation, losses
from nrl_trainer.algorithms.importance import ImportanceSampling
from nrl_trainer.algorithms.registry import AlgorithmFn
from nrl_trainer.devices import upload
from nrl_trainer.samples import Completion, Sample

# By a metric's name, the values whose mean over the whole update it is.
MetricValues = dict[str, Tensor]


@dataclass(frozen=True)
class TrainingSample:
    """A sample with all that the loss needs to know of it. Each sequence has a number for each loss token."""

    sample: Sample
    loss_weight: float = 0.0  # Multiplies each token's loss, or a preference pair's.
    advantages: Sequence[float] | float | None = None  # One number stands for all tokens. A demonstration has none.
    old_logprobs: Sequence[float] | None = None  # From before the step's first update. None is the current ones.
    ref_logprobs: Sequence[float] | None = None
    old_values: Sequence[float] | None = None  # The critic's, from before the step's first update.
    returns: Sequence[float] | None = None  # The critic's targets.
    source: str | None = None  # The data source, if metrics are reported for each.

    def __len__(self) -> int:
        return len(self.sample)

    @property
    def num_loss_tokens(self) -> int:
        return self.sample.completion.num_loss_tokens

    @property
    def token_advantages(self) -> Sequence[float] | None:
        if isinstance(self.advantages, int | float):
            return arrays.floats(np.full(self.num_loss_tokens, self.advantages))
        return self.advantages

    @property
    def has_advantage(self) -> bool:
        """Whether any token's advantage is other than zero."""
        return bool(np.any(self.advantages) if isinstance(self.advantages, Sequence) else self.advantages)


class TokenOutputs(NamedTuple):
    """The columns of a policy's outputs. Each is [loss token], but for the last.

    A backend gives only the first two if the others would equal the first, or no loss would read them.
    """

    logprobs: Tensor  # Under the distribution that was sampled from, with its temperature, top-p and top-k.
    entropies: Tensor  # Over all tokens.
    unfiltered_logprobs: Tensor  # Among all tokens.
    plain_logprobs: Tensor  # Among all tokens, and at a temperature of 1.
    teacher_token_logprobs: Tensor  # The same for a teacher's likeliest tokens, as [loss token, k].

    @classmethod
    def of(cls, outputs: Tensor) -> "TokenOutputs":
        logprobs, entropies, *further = outputs[:, :4].unbind(1)
        unfiltered_logprobs, plain_logprobs = further or (logprobs, logprobs)
        return cls(logprobs, entropies, unfiltered_logprobs, plain_logprobs, outputs[:, 4:])


class Objective(Protocol):
    """A loss function with its settings. The driver sends it to the training workers with each update."""

    @property
    def needs_entropy_grad(self) -> bool:
        """Whether the loss depends on the entropies. Otherwise the backend need not compute their gradient."""

    def __call__(self, outputs: Tensor, micro_batch: Sequence[TrainingSample]) -> tuple[Tensor, MetricValues]:
        """Returns the micro-batch's term of the update's loss, and its metrics.

        `outputs` has a row for each loss token, with the columns of `TokenOutputs`, or for a critic with its value.
        """


@dataclass(frozen=True)
class SftObjective:
    """Supervised fine-tuning on demonstrations."""

    loss: AlgorithmFn = AlgorithmFn("likelihood", losses.likelihood)  # noqa: RUF009 - frozen
    needs_entropy_grad = False

    def __call__(self, outputs: Tensor, micro_batch: Sequence[TrainingSample]) -> tuple[Tensor, MetricValues]:
        logprobs, entropies = outputs.unbind(1)
        token_losses = _call_checked(self.loss, like=logprobs, logprobs=logprobs, lengths=_lengths(micro_batch))
        metrics = {"entropy": entropies} | _by_source("loss", micro_batch, token_losses.split(_lengths(micro_batch)))
        return _weighted_sum(token_losses, micro_batch), metrics


@dataclass(frozen=True)
class DpoObjective:
    """Direct preference optimization. In a micro-batch, each chosen sample is followed by its rejected one."""

    algorithm: Algorithm
    loss: AlgorithmFn
    needs_entropy_grad = False

    def __call__(self, outputs: Tensor, micro_batch: Sequence[TrainingSample]) -> tuple[Tensor, MetricValues]:
        ref_logprobs = _concatenate((sample.ref_logprobs for sample in micro_batch), like=outputs)
        log_ratios = (outputs[:, 0] - ref_logprobs).split(_lengths(micro_batch))
        sequence_log_ratios = torch.stack([log_ratio.sum() for log_ratio in log_ratios])
        algorithm = self.algorithm
        return _pairs_loss(self.loss, sequence_log_ratios, micro_batch, algorithm.beta, algorithm.label_smoothing)


@dataclass(frozen=True)
class RewardModelObjective:
    """The Bradley-Terry loss. The samples are in pairs as for DPO, and each has gone through `scored_at_end`."""

    algorithm: Algorithm
    loss: AlgorithmFn
    needs_entropy_grad = False

    def __call__(self, outputs: Tensor, micro_batch: Sequence[TrainingSample]) -> tuple[Tensor, MetricValues]:
        return _pairs_loss(self.loss, outputs[:, 0], micro_batch, 1.0, self.algorithm.label_smoothing)


def scored_at_end(sample: Sample) -> Sample:
    """Returns the sample whose one output is the value after its last token, which is a reward model's score.

    A backend gives the value before each loss token, so this adds one. A sample's last token is no input of the model.
    """
    tokens = sample.completion.tokens
    loss_mask = [False] * len(tokens) + [True]
    return replace(sample, completion=Completion(arrays.join_ints([tokens, [0]]), [], loss_mask=loss_mask))


def _pairs_loss(
    loss: AlgorithmFn, scores: Tensor, micro_batch: Sequence[TrainingSample], beta: float, label_smoothing: float
) -> tuple[Tensor, MetricValues]:
    """Returns the loss and the metrics of a micro-batch of pairs. `scores` has a number for each sample."""
    chosen, rejected = scores.view(-1, 2).unbind(1)  # Each is [pair].
    pair_losses = _call_checked(
        loss, like=chosen, chosen=chosen, rejected=rejected, beta=beta, label_smoothing=label_smoothing
    )
    # A tie counts half, so that a model which has learned nothing is at chance.
    metrics = {"accuracy": (1 + (chosen - rejected).sign()) / 2, "margin": beta * (chosen - rejected)}
    chosen_samples = micro_batch[::2]
    metrics |= _by_source("loss", chosen_samples, pair_losses.split(1))
    weights = _to_tensor([sample.loss_weight for sample in chosen_samples], like=pair_losses)
    return (pair_losses * weights).sum(), metrics


class _TeacherTerms(NamedTuple):
    """What distillation adds to each token's advantage and to its loss."""

    advantages: Tensor
    token_losses: Tensor
    metrics: MetricValues


@dataclass(frozen=True)
class PolicyGradientObjective:
    """The loss of every RL algorithm. An expert's demonstrations may be among the rollouts, and get SFT's loss."""

    algorithm: Algorithm
    loss: AlgorithmFn
    kl: AlgorithmFn
    importance_sampling: ImportanceSampling | None

    @property
    def needs_entropy_grad(self) -> bool:
        return self.algorithm.entropy_bonus > 0

    def __call__(self, outputs: Tensor, micro_batch: Sequence[TrainingSample]) -> tuple[Tensor, MetricValues]:
        rollouts = [sample for sample in micro_batch if sample.advantages is not None]
        demonstrations = [sample for sample in micro_batch if sample.advantages is None]
        if not demonstrations:
            return self._policy_loss(outputs, rollouts)

        outputs_by_sample = list(zip(micro_batch, outputs.split(_lengths(micro_batch)), strict=True))
        rollout_outputs = [rows for sample, rows in outputs_by_sample if sample.advantages is not None]
        demonstration_outputs = [rows for sample, rows in outputs_by_sample if sample.advantages is None]
        if rollouts:
            policy_loss, metrics = self._policy_loss(torch.cat(rollout_outputs), rollouts)
        else:
            policy_loss = outputs.new_zeros(())
            metrics = {}
        expert_losses = losses.likelihood(torch.cat(demonstration_outputs)[:, 0])
        metrics["expertLoss"] = expert_losses
        return policy_loss + _weighted_sum(expert_losses, demonstrations), metrics

    def _policy_loss(self, outputs: Tensor, rollouts: Sequence[TrainingSample]) -> tuple[Tensor, MetricValues]:
        """The loss with its importance weights, its other terms and the teacher's. All vectors are [loss token]."""
        algorithm = self.algorithm
        clip = algorithm.clip
        token_outputs = TokenOutputs.of(outputs)
        logprobs = token_outputs.logprobs
        entropies = token_outputs.entropies
        if rollouts[0].old_logprobs is None:
            old_logprobs = logprobs.detach()
        else:
            old_logprobs = _concatenate((sample.old_logprobs for sample in rollouts), like=outputs)
        advantages = _concatenate((sample.token_advantages for sample in rollouts), like=outputs)
        teacher = self._teacher_terms(token_outputs, rollouts)
        if teacher:
            advantages = advantages + teacher.advantages
        token_losses = _call_checked(
            self.loss,
            like=logprobs,
            logprobs=logprobs,
            old_logprobs=old_logprobs,
            advantages=advantages,
            lengths=_lengths(rollouts),
            clip_low=clip.low,
            clip_high=clip.high,
            clip_dual=clip.dual,
        )

        completions = [rollout.sample.completion for rollout in rollouts]
        rollout_logprobs = _concatenate((completion.rollout_logprobs for completion in completions), like=outputs)
        log_ratios = logprobs.detach() - old_logprobs
        if algorithm.loss == "sequence-clipped":
            log_ratios = losses.sequence_means(log_ratios, _lengths(rollouts))
        ratios = log_ratios.exp()
        logprob_gaps = (old_logprobs - rollout_logprobs).abs()
        metrics = {
            "entropy": entropies,
            "logprobGap": logprob_gaps,
            "cappedShare": torch.zeros_like(logprob_gaps),
            "clipShare": (ratios < 1 - clip.low) | (ratios > 1 + clip.high),
        }

        if self.importance_sampling:
            weights, importance_metrics = self.importance_sampling.token_weights(
                logprobs, old_logprobs, rollout_logprobs, advantages
            )
            token_losses = token_losses * weights
            metrics |= importance_metrics
        if algorithm.kl.coefficient and not algorithm.kl.in_reward:
            metrics["kl"] = self._token_kls(token_outputs, old_logprobs, rollouts)
            token_losses = token_losses + algorithm.kl.coefficient * metrics["kl"]
        if teacher:
            token_losses = token_losses + teacher.token_losses
            metrics |= teacher.metrics
        if algorithm.entropy_bonus:
            token_losses = token_losses - algorithm.entropy_bonus * entropies
        return _weighted_sum(token_losses, rollouts), metrics

    def _teacher_terms(self, outputs: TokenOutputs, rollouts: Sequence[TrainingSample]) -> _TeacherTerms | None:
        """Returns what distillation adds, in the form that the spec asks for. None if the rollouts have no teacher."""
        all_scores = [scores for rollout in rollouts if (scores := rollout.sample.completion.scores)]
        if not all_scores:
            return None
        weight = self.algorithm.teacher_weight or 1
        logprobs = outputs.plain_logprobs.detach()
        log_ratios = logprobs - _concatenate((scores.logprobs for scores in all_scores), like=logprobs)
        metrics = {"teacherKl": log_ratios} | _by_source("teacherKl", rollouts, log_ratios.split(_lengths(rollouts)))
        zeros = torch.zeros_like(logprobs)
        if not self.algorithm.teacher_top_k:
            return _TeacherTerms(-weight * log_ratios, zeros, metrics)
        teacher_logprobs = upload(distillation.top_logprobs(all_scores), logprobs.device)
        token_losses = distillation.top_k_loss(outputs.teacher_token_logprobs, teacher_logprobs)
        return _TeacherTerms(zeros, weight * token_losses, metrics)

    def _token_kls(self, outputs: TokenOutputs, old_logprobs: Tensor, rollouts: Sequence[TrainingSample]) -> Tensor:
        """Estimates the KL divergence without top-p and top-k, which would keep other tokens for the reference."""
        settings = self.algorithm.kl
        logprobs = outputs.unfiltered_logprobs
        ref_logprobs = _concatenate((sample.ref_logprobs for sample in rollouts), like=logprobs)
        token_kls = _call_checked(self.kl, like=logprobs, logprobs=logprobs, reference_logprobs=ref_logprobs)
        if settings.ratio_weighted:
            token_kls = token_kls * losses.ratios(outputs.logprobs, old_logprobs)
        return token_kls.clamp(-settings.limit, settings.limit) if settings.limit else token_kls


@dataclass(frozen=True)
class ValueObjective:
    """The critic's loss in PPO."""

    clip: float
    needs_entropy_grad = False

    def __call__(self, outputs: Tensor, micro_batch: Sequence[TrainingSample]) -> tuple[Tensor, MetricValues]:
        values = outputs[:, 0]
        old_values = _concatenate((sample.old_values for sample in micro_batch), like=outputs)
        returns = _concatenate((sample.returns for sample in micro_batch), like=outputs)
        token_losses = losses.clipped_value(values, old_values, returns, self.clip)
        return _weighted_sum(token_losses, micro_batch), {"value": values}


def _lengths(samples: Sequence[TrainingSample]) -> list[int]:
    return [sample.num_loss_tokens for sample in samples]


def _concatenate(per_sample: Iterable[Sequence[float] | None], *, like: Tensor) -> Tensor:
    """Joins the samples' numbers into a vector of [loss token]."""
    parts = []
    for numbers in per_sample:
        assert numbers is not None, "a training sample lacks a field that its objective reads"
        parts.append(numbers)
    return _to_tensor(np.concatenate(parts), like=like)


def _to_tensor(numbers: Sequence[float] | NDArray[np.float64], *, like: Tensor) -> Tensor:
    return upload(torch.tensor(numbers, dtype=like.dtype), like.device)


def _weighted_sum(token_losses: Tensor, samples: Sequence[TrainingSample]) -> Tensor:
    weights = np.repeat([sample.loss_weight for sample in samples], _lengths(samples))
    return (token_losses * _to_tensor(weights, like=token_losses)).sum()


def _call_checked(fn: AlgorithmFn, *, like: Tensor, **arguments: object) -> Tensor:
    """Calls `fn`, and requires of its result the shape of `like`, and a gradient if that has one.

    A loss of another shape would broadcast, and one without a gradient would train nothing, both in silence.
    """
    result = fn(**arguments)
    if not isinstance(result, Tensor) or result.shape != like.shape:
        raise fn.result_error(f"a tensor of the shape {list(like.shape)}", result)
    if like.requires_grad and not result.requires_grad:
        raise fn.result_error("a tensor that has a gradient", result)
    return result


def _by_source(metric: str, samples: Sequence[TrainingSample], sample_values: Sequence[Tensor]) -> MetricValues:
    by_metric: dict[str, list[Tensor]] = {}
    for sample, values in zip(samples, sample_values, strict=True):
        if sample.source:
            by_metric.setdefault(f"source/{sample.source}/{metric}", []).append(values)
    return {name: torch.cat(values) for name, values in by_metric.items()}
