"""Turns a step's scored episodes into lessons, with what the models have said of their tokens."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, Literal

import torch

from nrl_api.spec.algorithm import Algorithm
from nrl_trainer.algorithms import advantages, filters
from nrl_trainer.algorithms.objectives import TrainingSample
from nrl_trainer.algorithms.registry import AlgorithmFn, AlgorithmFns
from nrl_trainer.experience import Episode, Group, LengthLimit
from nrl_trainer.samples import Sample

ModelRole = Literal["policy", "reference", "critic"]
Reader = Callable[[Sequence[Sample], ModelRole], list[list[float]]]
EpisodeSamples = tuple[TrainingSample, ...]  # An episode's, a demonstration's or a pair's.


@dataclass(frozen=True)
class TrainingBatch:
    policy: list[EpisodeSamples]
    critic: list[EpisodeSamples]  # The same episodes, or none.
    metrics: dict[str, float]


def build_training_batch(
    groups: Sequence[Group], algorithm: Algorithm, parts: AlgorithmFns, limit: LengthLimit, read: Reader
) -> TrainingBatch:
    episodes = [episode for group in groups for episode in group.episodes]
    kl = algorithm.kl

    def said(which: ModelRole, needed: object) -> list[list[float]] | None:
        """For each episode, of its tokens end to end."""
        if not needed:
            return None
        stream = iter(read([sample for episode in episodes for sample in episode.samples], which))
        return [list(chain.from_iterable(islice(stream, len(episode.samples)))) for episode in episodes]

    taxed = kl.coefficient and kl.in_reward
    several = algorithm.updates.passes * algorithm.updates.mini_batches > 1
    old = said("policy", taxed or several)
    reference = said("reference", kl.coefficient)
    values = said("critic", algorithm.has_critic)

    penalties = [filters.overlong_penalty(limit.length(e), limit.tokens, algorithm.overlong_penalty) for e in episodes]
    metrics = {"equalRewardShare": _equal_reward_share(groups, algorithm)}
    if algorithm.overlong_penalty.share:
        metrics["overlongPenalty"] = statistics.fmean(penalties)
    rewards = [[0.0] * episode.num_loss_tokens for episode in episodes]
    if taxed and old and reference:
        estimates = [_estimate(parts.kl, *pair) for pair in zip(old, reference, strict=True)]
        rewards = [[-kl.coefficient * estimate for estimate in each] for each in estimates]
        metrics["kl"] = statistics.fmean(chain.from_iterable(estimates))
    outcomes = (reward for group in groups for reward in group.rewards)
    for each, outcome, penalty in zip(rewards, outcomes, penalties, strict=True):
        each[-1] += outcome - penalty

    gains = _advantages(parts.advantage, algorithm, groups, rewards, values)
    policy = []
    critic = []
    for at, episode in enumerate(episodes):
        if not (algorithm.mask_cut_off and episode.truncated):
            known = {
                "advantages": gains[at],
                "old_logprobs": old and old[at],
                "ref_logprobs": reference and reference[at],
            }
            policy.append(_unit(episode, known))
            if values:
                returns = advantages.returns(rewards[at], values[at], algorithm.discount, algorithm.gae_lambda)
                critic.append(_unit(episode, {"old_values": values[at], "returns": returns}))
    return TrainingBatch(policy, critic, metrics)


def with_loss_weights(
    units: Sequence[EpisodeSamples], aggregation: AlgorithmFn, max_length: int, share: float = 1
) -> list[TrainingSample]:
    if not units:
        return []
    lengths = [sum(lesson.sample.completion.num_loss_tokens for lesson in unit) for unit in units]
    result = aggregation(lengths=lengths, max_length=max_length)
    if (weights := _numbers(result, len(units))) is None:
        raise aggregation.wrong(f"a list of {len(units)} finite numbers", result)
    return [
        replace(lesson, loss_weight=share * weight)
        for unit, weight in zip(units, weights, strict=True)
        for lesson in unit
    ]


def _equal_reward_share(groups: Sequence[Group], algorithm: Algorithm) -> float:
    """The share of groups whose rewards are all equal. An advantage that compares across groups has only one."""
    compared = [list(group.rewards) for group in groups]
    if not algorithm.compares_within_groups:
        compared = [list(chain.from_iterable(compared))]
    return statistics.fmean(len(rewards) > 1 and len(set(rewards)) == 1 for rewards in compared)


def _estimate(estimator: AlgorithmFn, old: list[float], reference: list[float]) -> list[float]:
    result = estimator(logprobs=torch.tensor(old), reference_logprobs=torch.tensor(reference))
    if (estimates := _numbers(result, len(old))) is None:
        raise estimator.wrong("a finite number for each token", result)
    return estimates


def _advantages(
    part: AlgorithmFn,
    algorithm: Algorithm,
    groups: Sequence[Group],
    rewards: list[list[float]],
    values: list[list[float]] | None,
) -> list[list[float]]:
    def grouped(items: Iterator[Any]) -> list[list[Any]]:
        return [list(islice(items, len(group.episodes))) for group in groups]

    offered = {"rewards": grouped(map(math.fsum, rewards)), "token_rewards": grouped(map(list, rewards))}
    by_critic = {"values": grouped(map(list, values)), "gae_lambda": algorithm.gae_lambda} if values else {}
    result = part(**offered, **by_critic, discount=algorithm.discount)
    found = []
    try:
        if [len(group) for group in result] == [len(group.episodes) for group in groups]:
            for gain, tokens in zip(chain.from_iterable(result), map(len, rewards), strict=True):
                found.append(_numbers(gain, tokens) or _numbers([gain] * tokens, tokens))
    except TypeError:
        found = []
    if not found or None in found:
        raise part.wrong("for each group a list, with a finite number for each reply or each of its tokens", result)
    return [each for each in found if each]


def _numbers(result: Any, count: int) -> list[float] | None:
    try:
        numbers = [float(each) for each in (result.tolist() if isinstance(result, torch.Tensor) else result)]
    except (TypeError, ValueError):
        return None
    return numbers if len(numbers) == count and all(map(math.isfinite, numbers)) else None


def _unit(episode: Episode, known: dict[str, Any]) -> EpisodeSamples:
    """Shares out lists that run over all of the episode's tokens."""
    streams = {name: iter(values) for name, values in known.items() if values}
    lessons = []
    for sample in episode.samples:
        own: dict[str, Any] = {
            name: list(islice(stream, sample.completion.num_loss_tokens)) for name, stream in streams.items()
        }
        lessons.append(TrainingSample(sample, **own))
    return tuple(lessons)
