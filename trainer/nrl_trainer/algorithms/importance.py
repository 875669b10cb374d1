"""Truncated importance sampling, which corrects for replies that other weights sampled."""

from torch import Tensor


def truncated_weights(log_ratios: Tensor, cap: float) -> Tensor:
    """Each token's probability under the trainer over that under the engine. The cap trades bias for variance."""
    return log_ratios.exp().clamp(max=cap)
