"""What the ranks minimise. Each turns a pack's outputs into its term of the update's loss, and into tallies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Protocol

import torch
from torch import Tensor

from nrl_api.spec.algorithm import Algorithm
from nrl_trainer.algorithms import losses
from nrl_trainer.algorithms.importance import ImportanceSampling
from nrl_trainer.algorithms.registry import AlgorithmFn
from nrl_trainer.devices import upload
from nrl_trainer.samples import Sample

# By a metric's name, the values whose mean over the whole update it is.
Tallies = dict[str, Tensor]


@dataclass(frozen=True)
class TrainingSample:
    """A sample and what is known of it. The lists have an entry for each of the reply's own tokens."""

    sample: Sample
    loss_weight: float = 0.0  # Of each token's loss, or of a pair's.
    advantages: list[float] | None = None  # A demonstration has none.
    old_logprobs: list[float] | None = (
        None  # What the model gave before the step's first update. None is what it gives now.
    )
    ref_logprobs: list[float] | None = None
    old_values: list[float] | None = None
    returns: list[float] | None = None
    source: str | None = None

    def __len__(self) -> int:
        return len(self.sample)


class Objective(Protocol):
    @property
    def learns_entropy(self) -> bool: ...

    def __call__(self, outputs: Tensor, pack: Sequence[TrainingSample]) -> tuple[Tensor, Tallies]:
        """`outputs` has a row for each own token: its log-prob and entropy, or the critic's value."""


@dataclass(frozen=True)
class SftObjective:
    loss: AlgorithmFn = AlgorithmFn("likelihood", losses.likelihood)  # noqa: RUF009 - frozen
    learns_entropy = False

    def __call__(self, outputs: Tensor, pack: Sequence[TrainingSample]) -> tuple[Tensor, Tallies]:
        logprobs, entropies = outputs.unbind(1)
        each = _shaped(self.loss, logprobs, logprobs=logprobs, lengths=_lengths(pack))
        tallies = {"entropy": entropies} | _by_source(pack, each.split(_lengths(pack)))
        return _weighted(each, pack), tallies


@dataclass(frozen=True)
class DpoObjective:
    """A chosen side is followed by its rejected one."""

    algorithm: Algorithm
    loss: AlgorithmFn
    learns_entropy = False

    def __call__(self, outputs: Tensor, pack: Sequence[TrainingSample]) -> tuple[Tensor, Tallies]:
        ratios = (outputs[:, 0] - _column(outputs, pack, lambda lesson: lesson.ref_logprobs)).split(_lengths(pack))
        chosen, rejected = torch.stack([side.sum() for side in ratios]).view(-1, 2).unbind(1)
        beta = self.algorithm.beta
        smoothing = self.algorithm.label_smoothing
        each = _shaped(self.loss, chosen, chosen=chosen, rejected=rejected, beta=beta, label_smoothing=smoothing)
        # A tie counts half, so that a model which equals its reference is at chance.
        tallies = {"accuracy": (1 + (chosen - rejected).sign()) / 2, "margin": beta * (chosen - rejected)}
        weights = _like(each, [lesson.loss_weight for lesson in pack[::2]])
        return (each * weights).sum(), tallies | _by_source(pack[::2], each.split(1))


@dataclass(frozen=True)
class PolicyGradientObjective:
    """An expert's demonstrations may be among the replies."""

    algorithm: Algorithm
    loss: AlgorithmFn
    kl: AlgorithmFn
    importance_sampling: ImportanceSampling | None

    @property
    def learns_entropy(self) -> bool:
        return self.algorithm.entropy_bonus > 0

    def __call__(self, outputs: Tensor, pack: Sequence[TrainingSample]) -> tuple[Tensor, Tallies]:
        replies = [lesson for lesson in pack if lesson.advantages is not None]
        shown = [lesson for lesson in pack if lesson.advantages is None]
        if not shown:
            return self._of_replies(outputs, replies)
        rows = list(zip(pack, outputs.split(_lengths(pack)), strict=True))
        of_replies = [own for lesson, own in rows if lesson.advantages is not None]
        of_shown = [own for lesson, own in rows if lesson.advantages is None]
        total, tallies = self._of_replies(torch.cat(of_replies), replies) if replies else (outputs.new_zeros(()), {})
        tallies["expertLoss"] = losses.likelihood(torch.cat(of_shown)[:, 0])
        return total + _weighted(tallies["expertLoss"], shown), tallies

    def _of_replies(self, outputs: Tensor, pack: Sequence[TrainingSample]) -> tuple[Tensor, Tallies]:
        (logprobs, entropies) = outputs.unbind(1)
        algorithm = self.algorithm
        clip = self.algorithm.clip
        old = (
            logprobs.detach()
            if pack[0].old_logprobs is None
            else _column(outputs, pack, lambda lesson: lesson.old_logprobs)
        )
        advantages = _column(outputs, pack, lambda lesson: lesson.advantages)
        each = _shaped(
            self.loss,
            logprobs,
            logprobs=logprobs,
            old_logprobs=old,
            advantages=advantages,
            lengths=_lengths(pack),
            clip_low=clip.low,
            clip_high=clip.high,
        )
        engine_logprobs = _column(outputs, pack, lambda lesson: lesson.sample.completion.rollout_logprobs)
        log_ratios = logprobs.detach() - old
        if algorithm.loss == "sequence-clipped":
            log_ratios = losses.sequence_means(log_ratios, _lengths(pack))
        ratios = log_ratios.exp()
        gap = (old - engine_logprobs).abs()
        tallies = {"entropy": entropies, "logprobGap": gap, "cappedShare": torch.zeros_like(gap)}
        tallies["clipShare"] = (ratios < 1 - clip.low) | (ratios > 1 + clip.high)
        if self.importance_sampling:
            weights, shares = self.importance_sampling.weigh(logprobs, old, engine_logprobs, advantages)
            each = each * weights
            tallies |= shares
        if algorithm.kl.coefficient and not algorithm.kl.in_reward:
            reference = _column(outputs, pack, lambda lesson: lesson.ref_logprobs)
            tallies["kl"] = _shaped(self.kl, logprobs, logprobs=logprobs, reference_logprobs=reference)
            each = each + algorithm.kl.coefficient * tallies["kl"]
        if algorithm.entropy_bonus:
            each = each - algorithm.entropy_bonus * entropies
        return _weighted(each, pack), tallies


@dataclass(frozen=True)
class ValueObjective:
    clip: float
    learns_entropy = False

    def __call__(self, outputs: Tensor, pack: Sequence[TrainingSample]) -> tuple[Tensor, Tallies]:
        old = _column(outputs, pack, lambda each: each.old_values)
        returns = _column(outputs, pack, lambda each: each.returns)
        return _weighted(losses.clipped_value(outputs[:, 0], old, returns, self.clip), pack), {"value": outputs[:, 0]}


def _lengths(pack: Sequence[TrainingSample]) -> list[int]:
    return [lesson.sample.completion.num_loss_tokens for lesson in pack]


def _column(
    like: Tensor, pack: Sequence[TrainingSample], of: Callable[[TrainingSample], list[float] | float | None]
) -> Tensor:
    """A lesson's one number stands for each of its tokens."""
    lists = (
        found if isinstance(found, list) else [found] * length
        for found, length in zip(map(of, pack), _lengths(pack), strict=True)
    )
    return _like(like, list(chain.from_iterable(lists)))


def _like(other: Tensor, numbers: Sequence[float | None]) -> Tensor:
    return upload(torch.tensor(numbers, dtype=other.dtype), other.device)


def _weighted(each: Tensor, pack: Sequence[TrainingSample]) -> Tensor:
    return (each * _column(each, pack, lambda lesson: lesson.loss_weight)).sum()


def _shaped(part: AlgorithmFn, like: Tensor, **offered: object) -> Tensor:
    """A loss of another shape would broadcast, and one without a gradient would train nothing, both in silence."""
    result = part(**offered)
    if not isinstance(result, Tensor) or result.shape != like.shape:
        raise part.wrong(f"a tensor of the shape {list(like.shape)}", result)
    if like.requires_grad and not result.requires_grad:
        raise part.wrong("a tensor that has a gradient", result)
    return result


def _by_source(pack: Sequence[TrainingSample], each: Sequence[Tensor]) -> Tallies:
    found: dict[str, list[Tensor]] = {}
    for lesson, values in zip(pack, each, strict=True):
        if lesson.source:
            found.setdefault(f"source/{lesson.source}/loss", []).append(values)
    return {name: torch.cat(values) for name, values in found.items()}
