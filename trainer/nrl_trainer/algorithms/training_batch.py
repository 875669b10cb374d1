"""Turns a step's scored episodes into training samples. This is where advantages are computed.

It runs on the driver. An episode may have several samples, and until the last moment its numbers are one list over the
loss tokens of all of them.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, Literal

import torch

from nrl_api.spec.algorithm import Algorithm
from nrl_trainer.algorithms import filters
from nrl_trainer.algorithms.advantages import returns
from nrl_trainer.algorithms.objectives import TrainingSample
from nrl_trainer.algorithms.registry import AlgorithmFn, AlgorithmFns
from nrl_trainer.experience import Episode, Group, LengthLimit
from nrl_trainer.samples import Sample

ModelRole = Literal["policy", "reference", "critic"]
# A forward pass. For each sample it returns the log-probs of its loss tokens, or the critic's values.
ComputeLogprobs = Callable[[Sequence[Sample], ModelRole], list[list[float]]]
EpisodeSamples = tuple[TrainingSample, ...]  # The samples of one episode, demonstration or preference pair.
_PerEpisode = list[list[float]]  # [episode][loss token]


@dataclass(frozen=True)
class TrainingBatch:
    """What a step trains on. The samples have no loss weights yet, since those depend on the mini-batch."""

    policy: list[EpisodeSamples]
    critic: list[EpisodeSamples]  # The same episodes, or none if there is no critic.
    metrics: dict[str, float]
    group_indices: list[int]  # For each of those episodes, the index of its group.
    mean_advantages: list[float]  # Over the tokens of each episode of the groups, even one that is masked.


def build_training_batch(
    groups: Sequence[Group],
    algorithm: Algorithm,
    fns: AlgorithmFns,
    limit: LengthLimit,
    compute_logprobs: ComputeLogprobs,
    *,
    has_dropout: bool = False,
) -> TrainingBatch:
    """Runs the forward passes that the algorithm needs, and computes each token's reward and advantage."""
    episodes = [episode for group in groups for episode in group.episodes]
    kl = algorithm.kl
    kl_in_reward = kl.coefficient and kl.in_reward
    has_several_updates = algorithm.updates.passes * algorithm.updates.mini_batches > 1

    # With one update and no dropout, the log-probs that the update itself computes are the old ones.
    needs_old_logprobs = kl_in_reward or has_several_updates or has_dropout
    old_logprobs = _forward(episodes, "policy", compute_logprobs) if needs_old_logprobs else None
    ref_logprobs = _forward(episodes, "reference", compute_logprobs) if kl.coefficient else None
    values = _forward(episodes, "critic", compute_logprobs) if algorithm.has_critic else None

    limits = [group.limit or limit for group in groups for _ in group.episodes]
    penalties = [
        filters.overlong_penalty(episode_limit.length(episode), episode_limit.tokens, algorithm.overlong_penalty)
        for episode, episode_limit in zip(episodes, limits, strict=True)
    ]
    metrics = {"equalRewardShare": _equal_reward_share(groups, algorithm)}
    if algorithm.overlong_penalty.share:
        metrics["overlongPenalty"] = statistics.fmean(penalties)

    # Each token pays its KL penalty, and the last one gets the episode's reward.
    token_rewards = [[0.0] * episode.num_loss_tokens for episode in episodes]
    if kl_in_reward and old_logprobs and ref_logprobs:
        pairs = zip(_unfiltered_logprobs(episodes, compute_logprobs) or old_logprobs, ref_logprobs, strict=True)
        token_kls = [_estimate_kl(fns.kl, logprobs, ref, kl.limit) for logprobs, ref in pairs]
        token_rewards = [[-kl.coefficient * token_kl for token_kl in episode_kls] for episode_kls in token_kls]
        metrics["kl"] = statistics.fmean(chain.from_iterable(token_kls))
    episode_rewards = (reward for group in groups for reward in group.rewards)
    for rewards, episode_reward, penalty in zip(token_rewards, episode_rewards, penalties, strict=True):
        rewards[-1] += episode_reward - penalty

    advantages = _compute_advantages(fns.advantage, algorithm, groups, token_rewards, values)

    policy = []
    critic = []
    group_of_episode = [index for index, group in enumerate(groups) for _ in group.episodes]
    group_indices = []
    for index, episode in enumerate(episodes):
        if algorithm.mask_cut_off and episode.truncated:
            continue  # Its reward has still counted towards the advantages of the others.
        policy_samples = _episode_samples(
            episode,
            advantages=advantages[index],
            old_logprobs=old_logprobs[index] if old_logprobs else None,
            ref_logprobs=ref_logprobs[index] if ref_logprobs else None,
        )
        policy.append(policy_samples)
        group_indices.append(group_of_episode[index])
        if values:
            targets = returns(token_rewards[index], values[index], algorithm.discount, algorithm.gae_lambda)
            critic.append(_episode_samples(episode, old_values=values[index], returns=targets))
    mean_advantages = [sum(by_token) / len(by_token) for by_token in advantages]
    return TrainingBatch(policy, critic, metrics, group_indices, mean_advantages)


def with_loss_weights(
    episodes: Sequence[EpisodeSamples], aggregation: AlgorithmFn, max_length: int, share: float = 1
) -> list[TrainingSample]:
    """The samples of one update, with the weights that `aggregation` gives. They make up `share` of its loss."""
    if not episodes:
        return []
    lengths = [sum(sample.num_loss_tokens for sample in samples) for samples in episodes]
    result = aggregation(lengths=lengths, max_length=max_length)
    weights = _finite_floats(result, len(episodes))
    if weights is None:
        raise aggregation.result_error(f"a list of {len(episodes)} finite numbers", result)
    return [
        replace(sample, loss_weight=share * weight)
        for samples, weight in zip(episodes, weights, strict=True)
        for sample in samples
    ]


def _forward(episodes: Sequence[Episode], role: ModelRole, compute_logprobs: ComputeLogprobs) -> _PerEpisode:
    """Returns one model's log-probs or values, with those of an episode's samples joined end to end."""
    samples = [sample for episode in episodes for sample in episode.samples]
    by_sample = iter(compute_logprobs(samples, role))
    return [list(chain.from_iterable(islice(by_sample, len(episode.samples)))) for episode in episodes]


def _unfiltered_logprobs(episodes: Sequence[Episode], compute_logprobs: ComputeLogprobs) -> _PerEpisode | None:
    """Returns the policy's log-probs among all tokens, as the reference's are. None if no top-p or top-k was used."""
    if not any(sample.completion.sampling_filter for episode in episodes for sample in episode.samples):
        return None
    unfiltered = [replace(episode, samples=tuple(map(Sample.unfiltered, episode.samples))) for episode in episodes]
    return _forward(unfiltered, "policy", compute_logprobs)


def _equal_reward_share(groups: Sequence[Group], algorithm: Algorithm) -> float:
    """The share of groups whose rewards are all equal. If advantages compare across groups, the batch is one group."""
    compared = [list(group.rewards) for group in groups]
    if not algorithm.compares_within_groups:
        compared = [list(chain.from_iterable(compared))]
    return statistics.fmean(len(rewards) > 1 and len(set(rewards)) == 1 for rewards in compared)


def _estimate_kl(
    estimator: AlgorithmFn, old_logprobs: list[float], ref_logprobs: list[float], limit: float | None
) -> list[float]:
    result = estimator(logprobs=torch.tensor(old_logprobs), reference_logprobs=torch.tensor(ref_logprobs))
    estimates = _finite_floats(result, len(old_logprobs))
    if estimates is None:
        raise estimator.result_error("a finite number for each token", result)
    return [max(-limit, min(estimate, limit)) for estimate in estimates] if limit else estimates


def _compute_advantages(
    advantage_fn: AlgorithmFn,
    algorithm: Algorithm,
    groups: Sequence[Group],
    token_rewards: _PerEpisode,
    values: _PerEpisode | None,
) -> _PerEpisode:
    """Calls the spec's advantage function, and returns an advantage for each token."""

    def by_group(by_episode: Iterable[Any]) -> list[list[Any]]:
        remaining = iter(by_episode)
        return [list(islice(remaining, len(group.episodes))) for group in groups]

    # The lists are copies, since a user's function may change them.
    arguments: dict[str, Any] = {
        "rewards": by_group(math.fsum(rewards) for rewards in token_rewards),
        "token_rewards": by_group(list(rewards) for rewards in token_rewards),
    }
    if values:
        arguments["values"] = by_group(list(episode_values) for episode_values in values)
        arguments["gae_lambda"] = algorithm.gae_lambda
    result = advantage_fn(**arguments, discount=algorithm.discount)

    try:
        advantages = _token_advantages(result, groups, [len(rewards) for rewards in token_rewards])
    except TypeError:  # The result is no list of lists.
        advantages = None
    if not advantages:
        expected = "for each group a list, with a finite number for each completion or each of its tokens"
        raise advantage_fn.result_error(expected, result)
    return advantages


def _token_advantages(result: Any, groups: Sequence[Group], lengths: list[int]) -> _PerEpisode | None:
    """Flattens an advantage function's result, and repeats an episode's one number for each token. None if invalid."""
    if [len(group) for group in result] != [len(group.episodes) for group in groups]:
        return None
    advantages = []
    for advantage, length in zip(chain.from_iterable(result), lengths, strict=True):
        per_token = _finite_floats(advantage, length) or _finite_floats([advantage] * length, length)
        if per_token is None:
            return None
        advantages.append(per_token)
    return advantages


def _finite_floats(result: Any, count: int) -> list[float] | None:
    """Returns `result` as a list, or None unless it holds exactly `count` finite numbers."""
    try:
        entries = result.tolist() if isinstance(result, torch.Tensor) else result
        numbers = [float(entry) for entry in entries]
    except (TypeError, ValueError):
        return None
    return numbers if len(numbers) == count and all(map(math.isfinite, numbers)) else None


def _episode_samples(episode: Episode, **per_token: list[float] | None) -> EpisodeSamples:
    """Divides lists that run over the whole episode among its samples. Each keyword is a field of `TrainingSample`."""
    samples = []
    start = 0
    for sample in episode.samples:
        end = start + sample.completion.num_loss_tokens
        fields: dict[str, Any] = {name: numbers[start:end] for name, numbers in per_token.items() if numbers}
        samples.append(TrainingSample(sample, **fields))
        start = end
    return tuple(samples)
