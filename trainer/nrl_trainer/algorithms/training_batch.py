"""Turns a step's scored episodes into training samples. This is where advantages are computed.

It runs on the driver. An episode may have several samples, and until the last moment its numbers are one array over the
loss tokens of all of them. A reward or an advantage that is the same for a whole episode stays one number.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from nrl_api.spec.algorithm import Algorithm
from nrl_trainer import arrays
from nrl_trainer.algorithms import filters
from nrl_trainer.algorithms.advantages import returns
from nrl_trainer.algorithms.objectives import TrainingSample
from nrl_trainer.algorithms.registry import AlgorithmFn, AlgorithmFns
from nrl_trainer.experience import Episode, Group, LengthLimit
from nrl_trainer.samples import Sample

ModelRole = Literal["policy", "reference", "critic"]
# A forward pass. For each sample it returns the log-probs of its loss tokens, or the critic's values.
ComputeLogprobs = Callable[[Sequence[Sample], ModelRole], list[Sequence[float]]]
EpisodeSamples = tuple[TrainingSample, ...]  # The samples of one episode, demonstration or preference pair.
_PerEpisode = list[Sequence[float]]  # [episode][loss token]
_Advantage = Sequence[float] | float  # An episode's, for each loss token or for all of them.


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

    episode_rewards = (reward for group in groups for reward in group.rewards)
    rewards = [reward - penalty for reward, penalty in zip(episode_rewards, penalties, strict=True)]

    # Each token pays its KL penalty, and the last one gets the episode's reward.
    token_rewards: _PerEpisode = []
    if kl_in_reward and old_logprobs and ref_logprobs:
        pairs = zip(_unfiltered_logprobs(episodes, compute_logprobs) or old_logprobs, ref_logprobs, strict=True)
        token_kls = [_estimate_kl(fns.kl, logprobs, ref, kl.limit) for logprobs, ref in pairs]
        metrics["kl"] = statistics.fmean(chain.from_iterable(token_kls))
        kl_rewards = (-kl.coefficient * np.asarray(episode_kls, float) for episode_kls in token_kls)
        token_rewards = list(map(_with_final_reward, kl_rewards, rewards))
        rewards = list(map(math.fsum, token_rewards))
    elif values or fns.advantage.takes("token_rewards"):
        zeros = (np.zeros(episode.num_loss_tokens) for episode in episodes)
        token_rewards = list(map(_with_final_reward, zeros, rewards))

    advantages = _compute_advantages(fns.advantage, algorithm, groups, rewards, token_rewards, values)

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
    mean_advantages = [
        advantage if isinstance(advantage, float) else sum(advantage) / len(advantage) for advantage in advantages
    ]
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
        for samples, weight in zip(episodes, weights.tolist(), strict=True)
        for sample in samples
    ]


def _forward(episodes: Sequence[Episode], role: ModelRole, compute_logprobs: ComputeLogprobs) -> _PerEpisode:
    """Returns one model's log-probs or values, with those of an episode's samples joined end to end."""
    samples = [sample for episode in episodes for sample in episode.samples]
    by_sample = iter(compute_logprobs(samples, role))
    return [arrays.join_floats(list(islice(by_sample, len(episode.samples)))) for episode in episodes]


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
    estimator: AlgorithmFn, old_logprobs: Sequence[float], ref_logprobs: Sequence[float], limit: float | None
) -> Sequence[float]:
    result = estimator(
        logprobs=torch.from_numpy(np.array(old_logprobs, np.float32)),
        reference_logprobs=torch.from_numpy(np.array(ref_logprobs, np.float32)),
    )
    estimates = _finite_floats(result, len(old_logprobs))
    if estimates is None:
        raise estimator.result_error("a finite number for each token", result)
    return arrays.floats(estimates.clip(-limit, limit) if limit else estimates)


def _with_final_reward(token_rewards: NDArray[np.float64], reward: float) -> Sequence[float]:
    token_rewards[-1] += reward
    return arrays.floats(token_rewards)


def _compute_advantages(
    advantage_fn: AlgorithmFn,
    algorithm: Algorithm,
    groups: Sequence[Group],
    rewards: list[float],
    token_rewards: _PerEpisode,
    values: _PerEpisode | None,
) -> list[_Advantage]:
    """Calls the spec's advantage function, and returns each episode's advantage."""

    def by_group(by_episode: Iterable[Any]) -> list[list[Any]]:
        remaining = iter(by_episode)
        return [list(islice(remaining, len(group.episodes))) for group in groups]

    arguments: dict[str, Any] = {"rewards": by_group(rewards)}
    for name, by_episode in (("token_rewards", token_rewards), ("values", values)):
        if by_episode and advantage_fn.takes(name):
            # A user's function is promised lists, and may change them.
            arguments[name] = by_group(by_episode if advantage_fn.is_built_in else map(list, by_episode))
    if values:
        arguments["gae_lambda"] = algorithm.gae_lambda
    result = advantage_fn(**arguments, discount=algorithm.discount)

    try:
        advantages = _episode_advantages(result, groups)
    except (TypeError, ValueError):  # The result is no list of lists, or has something other than numbers.
        advantages = None
    if not advantages:
        expected = "for each group a list, with a finite number for each completion or each of its tokens"
        raise advantage_fn.result_error(expected, result)
    return advantages


def _episode_advantages(result: Any, groups: Sequence[Group]) -> list[_Advantage] | None:
    """Flattens an advantage function's result. None if it is invalid."""
    if [len(group) for group in result] != [len(group.episodes) for group in groups]:
        return None
    episodes = (episode for group in groups for episode in group.episodes)
    advantages: list[_Advantage] = []
    for advantage, episode in zip(chain.from_iterable(result), episodes, strict=True):
        per_token = None if isinstance(advantage, float) else _finite_floats(advantage, episode.num_loss_tokens)
        if per_token is not None:
            advantages.append(arrays.floats(per_token))
        elif math.isfinite(number := float(advantage)):
            advantages.append(number)
        else:
            return None
    return advantages


def _finite_floats(result: Any, count: int) -> NDArray[np.float64] | None:
    """Returns `result` as an array, or None unless it holds exactly `count` finite numbers."""
    try:
        if isinstance(result, torch.Tensor):
            numbers = result.double().numpy(force=True)
        elif isinstance(result, arrays.CompactArray):
            numbers = np.asarray(result, float)
        else:
            numbers = np.fromiter(map(float, result), float)
    except (TypeError, ValueError):
        return None
    return numbers if numbers.shape == (count,) and np.isfinite(numbers).all() else None


def _episode_samples(episode: Episode, **per_token: Sequence[float] | float | None) -> EpisodeSamples:
    """Divides arrays that run over the whole episode among its samples. Each keyword is a field of `TrainingSample`."""
    samples = []
    start = 0
    for sample in episode.samples:
        end = start + sample.completion.num_loss_tokens
        fields: dict[str, Any] = {
            name: numbers if numbers is None or isinstance(numbers, float) else numbers[start:end]
            for name, numbers in per_token.items()
        }
        samples.append(TrainingSample(sample, **fields))
        start = end
    return tuple(samples)
