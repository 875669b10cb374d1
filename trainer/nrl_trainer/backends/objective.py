"""From hidden states to a step's loss, in the same way for every backend."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nrl_trainer.algorithms import grpo, importance
from nrl_trainer.backends.protocol import Losses
from nrl_trainer.backends.tokens import Tokens

_LOGITS_AT_ONCE = 2**25


def reply_logprobs(head: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, tokens: Tokens, width: int) -> Tensor:
    """`head` turns hidden states and their targets into log-probs, by way of `width` logits each.

    The logits outweigh all other activations, so they exist a slice at a time and are made again for backward.
    """
    rows = max(1, _LOGITS_AT_ONCE // width)
    slices = zip(hidden[tokens.learned].split(rows), tokens.targets[tokens.learned].split(rows), strict=True)
    return torch.cat([checkpoint(head, *pair, use_reentrant=False) for pair in slices])


class Objective:
    """Of one step. Its terms are to be summed over all passes and ranks."""

    def __init__(self, reply_tokens: int, importance_cap: float | None, device: torch.device) -> None:
        self._reply_tokens, self._cap = reply_tokens, importance_cap
        self._totals = torch.zeros(4, device=device)

    def term(self, logprobs: Tensor, tokens: Tokens) -> Tensor:
        losses = grpo.token_losses(logprobs, tokens.advantages[tokens.learned])
        drift = logprobs.detach() - tokens.sampled[tokens.learned]
        capped = torch.zeros_like(drift)
        if self._cap:
            weights = importance.truncated_weights(drift, self._cap)
            losses, capped = losses * weights, weights == self._cap
        loss = losses.sum() / self._reply_tokens
        self._totals += torch.stack([loss.detach(), drift.abs().sum(), capped.sum(), tokens.learned.sum()])
        return loss

    def total(self, *, duplicate: bool = False) -> Losses:
        """A `duplicate` has computed the same terms as another rank."""
        totals = torch.zeros_like(self._totals) if duplicate else self._totals
        dist.all_reduce(totals)
        loss, gap, capped, count = totals.tolist()
        return Losses(loss, gap / count, capped / count)
