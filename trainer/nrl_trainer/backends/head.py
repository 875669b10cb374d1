"""The output layer and the softmax as one operation, with the gradient worked out by hand.

Autograd would make a dozen float32 tensors of the logits' size. Here there is one, in the weights' precision, and the
rest exists a few rows at a time.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from nrl_trainer.backends import outputs

_IN_A_CPU_CACHE = 2**19


def _slices(count: int, width: int, most: int) -> Iterator[slice]:
    rows = max(1, most // width)
    return (slice(start, start + rows) for start in range(0, count, rows))


def _blocks(logits: Tensor) -> Iterator[slice]:
    return _slices(len(logits), logits.shape[1], outputs.LOGITS_AT_ONCE if logits.is_cuda else _IN_A_CPU_CACHE)


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, targets: Tensor, scales: Tensor, entropy: bool) -> Tensor:
        found = hidden.new_empty(len(hidden), 2, dtype=torch.float32)
        context.kept = None  # The logits that are made last, with which the backward pass begins.
        for rows in reversed([*_slices(len(hidden), len(weight), outputs.LOGITS_AT_ONCE)]):
            context.kept = logits = hidden[rows] @ weight.T
            for block in _blocks(logits):
                every = logits[block].to(torch.float32, copy=True).mul_(scales[rows][block, None]).log_softmax(-1)
                found[rows][block, :1] = every.gather(1, targets[rows][block, None])
                found[rows][block, 1] = -every.exp().mul_(every).sum(-1)
        context.save_for_backward(hidden, weight, targets, scales, found)
        context.entropy = entropy
        return found

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, scales, found = context.saved_tensors
        of_hidden, gradient = torch.empty_like(hidden), gradient * scales[:, None]
        of_weight = torch.zeros_like(weight) if context.needs_input_grad[1] else None
        for rows in _slices(len(hidden), len(weight), outputs.LOGITS_AT_ONCE):
            logits, context.kept = hidden[rows] @ weight.T if context.kept is None else context.kept, None
            for block in _blocks(logits):
                by_logprob, by_entropy = gradient[rows][block].split(1, dim=1)
                scaled = logits[block].float().mul_(scales[rows][block, None])
                if context.entropy:  # The entropy H has the slope −p (log p + H).
                    every = scaled.log_softmax(-1)
                    slopes = every.exp().mul_(-by_logprob - by_entropy * (every + found[rows][block, 1:]))
                else:
                    slopes = scaled.softmax(-1).mul_(-by_logprob)
                logits[block] = slopes.scatter_add_(1, targets[rows][block, None], by_logprob)
            of_hidden[rows] = logits @ weight
            if of_weight is not None:
                of_weight.addmm_(logits.T, hidden[rows])
        return of_hidden, of_weight, None, None, None


# From hidden states, the weight, targets, factors of the logits, and whether entropies need a gradient: a row for each
# target, with its log-prob and the entropy.
scores: Callable[[Tensor, Tensor, Tensor, Tensor, bool], Tensor] = _Scores.apply
