"""Losses and KL estimates. Tensors have an entry for each learned token of some replies, end to end."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

_LARGEST_EXPONENT = 20


def clipped(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> Tensor:
    """PPO (Schulman et al., 2017), with DAPO's two bounds (Yu et al., 2025)."""
    ratios = _exp(logprobs - old_logprobs)
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip_low, 1 + clip_high) * advantages)


def sequence_clipped(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, lengths: list[int], clip_low: float, clip_high: float
) -> Tensor:
    """GSPO (Zheng et al., 2025): each token has its reply's geometric mean of ratios, and its own gradient."""
    shared = sequence_means(logprobs.detach() - old_logprobs, lengths)
    return clipped(logprobs - logprobs.detach(), -shared, advantages, clip_low, clip_high)


def cispo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> Tensor:
    """MiniMax-M1 (2025): the ratio is a clipped weight, so no token loses its gradient."""
    weights = _exp(logprobs.detach() - old_logprobs).clamp(1 - clip_low, 1 + clip_high)
    return -weights * advantages * logprobs


def reinforce(logprobs: Tensor, advantages: Tensor) -> Tensor:
    return -advantages * logprobs


def likelihood(logprobs: Tensor) -> Tensor:
    return -logprobs


def sigmoid(chosen: Tensor, rejected: Tensor, beta: float, label_smoothing: float) -> Tensor:
    """DPO (Rafailov et al., 2023) with Mitchell's smoothing. For each pair, its sides' log-ratios to the reference."""
    margins = beta * (chosen - rejected)
    losses: Tensor = -(1 - label_smoothing) * logsigmoid(margins) - label_smoothing * logsigmoid(-margins)
    return losses


def clipped_value(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    held = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum((values - returns).square(), (held - returns).square()) / 2


def sequence_means(values: Tensor, lengths: list[int]) -> Tensor:
    """For each token, the mean of the values of its completion."""
    return torch.cat([part.mean().expand_as(part) for part in values.split(lengths)])


# Schulman, "Approximating KL divergence", 2020.
def k1(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    return logprobs - reference_logprobs


def k2(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    return (logprobs - reference_logprobs).square() / 2


def k3(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    return _exp(reference_logprobs - logprobs) - 1 + logprobs - reference_logprobs


def _exp(exponents: Tensor) -> Tensor:
    """An infinite ratio would give a gradient of NaN, even where it is clipped."""
    return exponents.clamp(max=_LARGEST_EXPONENT).exp()
