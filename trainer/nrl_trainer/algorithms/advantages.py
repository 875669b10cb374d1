"""From rewards to advantages. Each takes lists by group and by reply, and gives a number for each reply or token."""

import statistics
from collections.abc import Sequence

import numpy

Groups = Sequence[Sequence[float]]
TokenGroups = Sequence[Sequence[Sequence[float]]]
_GROUP_EPSILON = 1e-4
_BATCH_EPSILON = 1e-8


def group_centered(rewards: Groups) -> list[list[float]]:
    """Dr. GRPO (Liu et al., 2025)."""
    # `statistics` is exact, so equal rewards leave no residue for a division to blow up.
    means = [statistics.mean(group) for group in rewards]
    return [[reward - mean for reward in group] for group, mean in zip(rewards, means, strict=True)]


def group_normalized(rewards: Groups) -> list[list[float]]:
    """GRPO (Shao et al., 2024)."""
    scales = [statistics.stdev(group) + _GROUP_EPSILON for group in rewards]
    return [[each / scale for each in group] for group, scale in zip(group_centered(rewards), scales, strict=True)]


def leave_one_out(rewards: Groups) -> list[list[float]]:
    """RLOO (Ahmadian et al., 2024): the distance from the mean of the others."""
    return [[each * len(group) / (len(group) - 1) for each in group] for group in group_centered(rewards)]


def batch_normalized(token_rewards: TokenGroups, discount: float) -> list[list[list[float]]]:
    """REINFORCE++ (Hu, 2025)."""
    return _whitened([[_to_go(rewards, discount) for rewards in group] for group in token_rewards])


def gae(token_rewards: TokenGroups, values: TokenGroups, discount: float, gae_lambda: float) -> list[list[list[float]]]:
    """Schulman et al., 2016, and then whitened, as is usual for PPO."""
    groups = (zip(*pair, strict=True) for pair in zip(token_rewards, values, strict=True))
    return _whitened([[_gae(*reply, discount, gae_lambda) for reply in group] for group in groups])


def returns(rewards: Sequence[float], values: Sequence[float], discount: float, gae_lambda: float) -> list[float]:
    """What the critic should have said of one reply."""
    return [gain + value for gain, value in zip(_gae(rewards, values, discount, gae_lambda), values, strict=True)]


def _gae(rewards: Sequence[float], values: Sequence[float], discount: float, gae_lambda: float) -> list[float]:
    steps = zip(rewards, values, [*values[1:], 0.0], strict=True)
    return _to_go([reward + discount * after - before for reward, before, after in steps], discount * gae_lambda)


def _to_go(terms: Sequence[float], factor: float) -> list[float]:
    sums = []
    running = 0.0
    for term in reversed(terms):
        sums.append(running := term + factor * running)
    return sums[::-1]


def _whitened(groups: TokenGroups) -> list[list[list[float]]]:
    every = numpy.concatenate([reply for group in groups for reply in group])
    mean, scale = (every[0], 1.0) if every.min() == every.max() else (every.mean(), every.std() + _BATCH_EPSILON)
    return [[((numpy.array(reply) - mean) / scale).tolist() for reply in group] for group in groups]
