"""How tokens' losses add up: each gives, for each reply of an update, the weight of one of its tokens.

The driver works these out for the whole update, so any split among ranks and passes gives the same gradient.
"""

from collections.abc import Sequence


def token_mean(lengths: Sequence[int]) -> list[float]:
    return [1 / sum(lengths)] * len(lengths)


def sequence_mean(lengths: Sequence[int]) -> list[float]:
    return [1 / (len(lengths) * length) for length in lengths]


def sequence_sum(lengths: Sequence[int]) -> list[float]:
    return [1 / len(lengths)] * len(lengths)


def constant(lengths: Sequence[int], max_length: int) -> list[float]:
    """Dr. GRPO's."""
    return [1 / (len(lengths) * max_length)] * len(lengths)
