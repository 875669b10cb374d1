"""The formulas that turn rewards into advantages. `training_batch.build_training_batch` calls the one in the spec.

Each takes lists by group and by completion, and returns a number for each completion or for each of its tokens.
"""

import statistics
from collections.abc import Sequence

import numpy

from nrl_trainer import arrays

PerCompletion = Sequence[Sequence[float]]  # [group][completion]
PerToken = Sequence[Sequence[Sequence[float]]]  # [group][completion][token]
_GROUP_EPSILON = 1e-4
_LEAVE_ONE_OUT_EPSILON = 1e-6
_BATCH_EPSILON = 1e-8


def none(rewards: PerCompletion) -> list[list[float]]:
    """Gives the rewards no part, in a run that learns only from a teacher."""
    return [[0.0] * len(group) for group in rewards]


def group_centered(rewards: PerCompletion) -> list[list[float]]:
    """Subtracts the group's mean, as Dr. GRPO does (Liu et al., 2025)."""
    # `statistics` is exact, so equal rewards leave no residue for a division to blow up.
    means = [statistics.mean(group) for group in rewards]
    return [[reward - mean for reward in group] for group, mean in zip(rewards, means, strict=True)]


def group_normalized(rewards: PerCompletion) -> list[list[float]]:
    """Subtracts the group's mean and divides by its standard deviation, as GRPO does (Shao et al., 2024)."""
    scales = [statistics.stdev(group) + _GROUP_EPSILON for group in rewards]
    groups = group_centered(rewards)
    return [[centered / scale for centered in group] for group, scale in zip(groups, scales, strict=True)]


def leave_one_out(rewards: PerCompletion) -> list[list[float]]:
    """Subtracts the mean of the group's other completions, as RLOO does (Ahmadian et al., 2024)."""
    return [[centered * len(group) / (len(group) - 1) for centered in group] for group in group_centered(rewards)]


def leave_one_out_normalized(rewards: PerCompletion) -> list[list[float]]:
    """Also divides by the standard deviation of those others, unless they all agree, as NeMo-RL's GRPO does."""
    advantages = leave_one_out(rewards)
    for group, group_advantages in zip(rewards, advantages, strict=True):
        for index in range(len(group)):
            others = [*group[:index], *group[index + 1 :]]
            if len(set(others)) > 1:
                group_advantages[index] /= float(numpy.std(others, ddof=1)) + _LEAVE_ONE_OUT_EPSILON
    return advantages


def batch_normalized(token_rewards: PerToken, discount: float) -> PerToken:
    """Whitens each token's discounted return over the whole batch, as REINFORCE++ does (Hu, 2025)."""
    return _whiten([[_discounted_sums(rewards, discount) for rewards in group] for group in token_rewards])


def gae(token_rewards: PerToken, values: PerToken, discount: float, gae_lambda: float) -> PerToken:
    """Returns generalized advantage estimates (Schulman et al., 2016), whitened as is usual for PPO."""
    estimates = []
    for group_rewards, group_values in zip(token_rewards, values, strict=True):
        completions = zip(group_rewards, group_values, strict=True)
        estimates.append([_gae(rewards, predicted, discount, gae_lambda) for rewards, predicted in completions])
    return _whiten(estimates)


def returns(rewards: Sequence[float], values: Sequence[float], discount: float, gae_lambda: float) -> Sequence[float]:
    """The critic's target for each token of one completion."""
    advantages = _gae(rewards, values, discount, gae_lambda)
    return arrays.floats(numpy.asarray(advantages, float) + numpy.asarray(values, float))


def _gae(rewards: Sequence[float], values: Sequence[float], discount: float, gae_lambda: float) -> Sequence[float]:
    current_values = numpy.asarray(values, float)
    next_values = numpy.append(current_values[1:], 0.0)
    td_errors = numpy.asarray(rewards, float) + discount * next_values - current_values
    return _discounted_sums(td_errors.tolist(), discount * gae_lambda)


def _discounted_sums(terms: Sequence[float], discount: float) -> Sequence[float]:
    """For each term, the discounted sum of it and all that follow."""
    sums = []
    running = 0.0
    for term in reversed(terms):
        running = term + discount * running
        sums.append(running)
    return arrays.floats(sums[::-1])


def _whiten(groups: PerToken) -> PerToken:
    """Shifts and scales the numbers to a mean of 0 and a standard deviation of 1, over all tokens of the batch."""
    all_tokens = numpy.concatenate([completion for group in groups for completion in group], dtype=float)
    if all_tokens.min() == all_tokens.max():
        mean = all_tokens[0]
        scale = 1.0
    else:
        mean = all_tokens.mean()
        scale = all_tokens.std() + _BATCH_EPSILON
    return [
        [arrays.floats((numpy.asarray(completion, float) - mean) / scale) for completion in group] for group in groups
    ]
