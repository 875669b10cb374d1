"""Losses and KL estimates. Tensors are [loss token], with the completions end to end, unless a docstring says more."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

_LARGEST_EXPONENT = 20


def ratios(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    """Each token's probability over its old one."""
    return _bounded_exp(logprobs - old_logprobs)


def clipped(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    clip_low: float,
    clip_high: float,
    clip_dual: float | None = None,
) -> Tensor:
    """PPO's clipped loss (Schulman et al., 2017), with DAPO's two bounds (Yu et al., 2025).

    With `clip_dual`, a negative advantage has an upper bound on its ratio too (Ye et al., 2020).
    """
    token_ratios = ratios(logprobs, old_logprobs)
    gains = torch.minimum(token_ratios * advantages, token_ratios.clamp(1 - clip_low, 1 + clip_high) * advantages)
    if clip_dual:
        gains = torch.where(advantages < 0, torch.maximum(gains, clip_dual * advantages), gains)
    return -gains


def sequence_clipped(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    lengths: list[int],
    clip_low: float,
    clip_high: float,
    clip_dual: float | None = None,
) -> Tensor:
    """GSPO's loss (Zheng et al., 2025). A token has its completion's geometric mean ratio, and its own gradient."""
    sequence_log_ratios = sequence_means(logprobs.detach() - old_logprobs, lengths)
    return clipped(logprobs - logprobs.detach(), -sequence_log_ratios, advantages, clip_low, clip_high, clip_dual)


def cispo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> Tensor:
    """MiniMax-M1's loss (2025). The ratio is a clipped weight, so no token loses its gradient."""
    weights = ratios(logprobs.detach(), old_logprobs).clamp(1 - clip_low, 1 + clip_high)
    return -weights * advantages * logprobs


def reinforce(logprobs: Tensor, advantages: Tensor) -> Tensor:
    """The plain policy gradient, with no ratio and no clipping."""
    return -advantages * logprobs


def likelihood(logprobs: Tensor) -> Tensor:
    """The negative log-likelihood, which is SFT's loss."""
    return -logprobs


def sigmoid(chosen: Tensor, rejected: Tensor, beta: float, label_smoothing: float) -> Tensor:
    """DPO's loss (Rafailov et al., 2023), with Mitchell's label smoothing.

    `chosen` and `rejected` are [pair], and hold a completion's log-ratio of the policy to the reference. With a
    reward model's scores in their place, and a `beta` of 1, it is the Bradley-Terry loss.
    """
    margins = beta * (chosen - rejected)
    losses: Tensor = -(1 - label_smoothing) * logsigmoid(margins) - label_smoothing * logsigmoid(-margins)
    return losses


def clipped_value(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """PPO's value loss: the larger of the squared errors with and without clipping."""
    clipped_values = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum((values - returns).square(), (clipped_values - returns).square()) / 2


def sequence_means(values: Tensor, lengths: list[int]) -> Tensor:
    """For each token, the mean of the values of its completion."""
    return torch.cat([completion.mean().expand_as(completion) for completion in values.split(lengths)])


# The three estimators are from Schulman, "Approximating KL divergence", 2020.
def k1(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The log-ratio, which is unbiased but may be negative."""
    return logprobs - reference_logprobs


def k2(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Half the squared log-ratio, which is biased but has a low variance."""
    return (logprobs - reference_logprobs).square() / 2


def k3(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The estimator that GRPO uses, which is unbiased and never negative."""
    return _bounded_exp(reference_logprobs - logprobs) - 1 + logprobs - reference_logprobs


def _bounded_exp(exponents: Tensor) -> Tensor:
    """Exponentiates up to a bound. An infinite ratio would give a gradient of NaN, even where it is clipped."""
    return exponents.clamp(max=_LARGEST_EXPONENT).exp()
