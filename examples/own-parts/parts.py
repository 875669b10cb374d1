"""Each function takes the arguments that it names. docs/algorithms.md lists what is on offer."""

import statistics

from torch import Tensor


def above_median(rewards: list[list[float]]) -> list[list[float]]:
    """1 for the better half of each group, and 0 for the rest."""
    return [[float(reward > statistics.median(group)) for reward in group] for group in rewards]


def surprise(logprobs: Tensor, advantages: Tensor) -> Tensor:
    """Imitates the replies that have an advantage."""
    return -advantages * logprobs


def unsolved(rewards: list[float]) -> bool:
    return min(rewards) < 1
