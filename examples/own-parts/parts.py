"""Each function takes the arguments that it names. docs/algorithms.md lists what is on offer."""

import statistics

from torch import Tensor


def above_median(rewards: list[list[float]]) -> list[list[float]]:
    """Gives an advantage of 1 to the better half of each group, and 0 to the rest."""
    return [[float(reward > statistics.median(group)) for reward in group] for group in rewards]


def surprise(logprobs: Tensor, advantages: Tensor) -> Tensor:
    """Returns a loss that imitates the completions that have an advantage."""
    return -advantages * logprobs


def unsolved(rewards: list[float]) -> bool:
    """Keeps a group unless all its completions have the full reward."""
    return min(rewards) < 1
