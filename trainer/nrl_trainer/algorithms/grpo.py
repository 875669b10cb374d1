"""GRPO (Shao et al., 2024) with one update for each batch and no KL term, averaged over tokens."""

import statistics
from collections.abc import Sequence

from torch import Tensor

_EPSILON = 1e-4


def advantages(rewards: Sequence[float]) -> list[float]:
    """Each reward's distance from its group's mean, in standard deviations."""
    # `statistics` is exact, so equal rewards leave no residue for the division to blow up.
    mean, deviation = statistics.mean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (deviation + _EPSILON) for reward in rewards]


def token_losses(logprobs: Tensor, advantages: Tensor) -> Tensor:
    """The policy that sampled is the one that learns, so the ratio is 1: it needs no second pass and never clips."""
    return -advantages * (logprobs - logprobs.detach()).exp()
