"""How the tokens' losses add up. Each function returns, for each completion of an update, the weight of its tokens.

The driver computes the weights for the whole update, so any split into ranks and micro-batches gives the same gradient.
"""

from collections.abc import Sequence


def token_mean(lengths: Sequence[int]) -> list[float]:
    """Averages over all tokens of the update."""
    return [1 / sum(lengths)] * len(lengths)


def sequence_mean(lengths: Sequence[int]) -> list[float]:
    """Averages over each completion's tokens, and then over the completions."""
    return [1 / (len(lengths) * length) for length in lengths]


def sequence_sum(lengths: Sequence[int]) -> list[float]:
    """Sums over each completion's tokens, and then averages over the completions."""
    return [1 / len(lengths)] * len(lengths)


def constant(lengths: Sequence[int], max_length: int) -> list[float]:
    """Divides each completion's sum by the length limit before it averages them, as Dr. GRPO does."""
    return [1 / (len(lengths) * max_length)] * len(lengths)
