"""The output layer and the softmax as one operation, with the gradient worked out by hand.

Autograd would make a dozen float32 tensors of the logits' size. Here the logits exist a slice at a time, in the
weights' precision, and are made again for the backward pass. Ranks may split the vocabulary, and never gather logits.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from nrl_trainer.backends import compiling, outputs

_IN_A_CPU_CACHE = 2**19


def scores(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    scales: Tensor,
    entropy: bool,
    vocabulary_group: ProcessGroup | None = None,
) -> Tensor:
    """Returns a row for each target, with its log-prob and the entropy. The latter has a gradient only with `entropy`.

    `scales` multiply each row's logits. With a `vocabulary_group`, `weight` has this rank's share of the vocabulary,
    `targets` count from its first row, and the gradient of `hidden` is this rank's term of a sum.
    """
    apply: Callable[..., Tensor] = _Scores.apply
    return apply(hidden, weight, targets, scales, entropy, vocabulary_group)


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        scales: Tensor,
        entropy: bool,
        vocabulary_group: ProcessGroup | None,
    ) -> Tensor:
        # For each row: the target's scaled logit, the log of the softmax's denominator, and the entropy.
        statistics = hidden.new_zeros(3, len(hidden), dtype=torch.float32)
        target_logits, normalizers, entropies = statistics
        if not len(weight):  # This rank has only the vocabulary's padding.
            normalizers.fill_(-torch.inf)
        summarize = compiling.for_device(_summarize, hidden.device)
        context.kept = None  # The logits that are made last, with which the backward pass begins.
        for rows in reversed([*_slices(hidden, weight)]):
            context.kept = None  # Freed before the next are made.
            context.kept = hidden[rows] @ weight.T
            columns, is_here = _columns(targets[rows], weight)
            target_logits[rows] = context.kept.gather(1, columns)[:, 0] * (scales[rows] * is_here)
            for block in _blocks(context.kept):
                normalizers[rows][block], entropies[rows][block] = summarize(context.kept[block], scales[rows][block])
        if vocabulary_group:
            target_logits, normalizers, entropies = _over_whole_vocabulary(statistics, vocabulary_group)
        logprobs = target_logits - normalizers
        context.save_for_backward(hidden, weight, targets, scales, normalizers, logprobs, entropies)
        context.entropy = entropy
        return torch.stack([logprobs, entropies], dim=1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, scales, normalizers, logprobs, entropies = context.saved_tensors
        # A logit of log-prob l and probability p has the slope p × (constant + linear × l), since the entropy H has the
        # slope −p (l + H). The target's logit has `by_logprob` more.
        by_logprob = gradient[:, 0] * scales
        linear = -gradient[:, 1] * scales if context.entropy else torch.zeros_like(scales)
        constant = linear * entropies - by_logprob
        target_slopes = logprobs.exp() * (constant + linear * logprobs) + by_logprob

        to_slopes = compiling.for_device(_to_slopes, hidden.device)
        of_hidden = torch.zeros_like(hidden)
        of_weight = None
        for rows in _slices(hidden, weight):
            logits = hidden[rows] @ weight.T if context.kept is None else context.kept
            context.kept = None
            for block in _blocks(logits):
                to_slopes(
                    logits[block],
                    scales[rows][block, None],
                    normalizers[rows][block, None],
                    constant[rows][block, None],
                    linear[rows][block, None] if context.entropy else None,
                )
            columns, is_here = _columns(targets[rows], weight)
            at_targets = torch.where(is_here, target_slopes[rows], logits.gather(1, columns)[:, 0])
            logits.scatter_(1, columns, at_targets[:, None].to(logits.dtype))
            torch.mm(logits, weight, out=of_hidden[rows])
            if context.needs_input_grad[1]:
                of_weight = _add_product(of_weight, logits.T, hidden[rows])
            del logits
        if context.needs_input_grad[1]:
            of_weight = torch.zeros_like(weight) if of_weight is None else of_weight.to(weight.dtype)
        return of_hidden, of_weight, None, None, None, None


def _summarize(logits: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each row's log of the softmax's denominator, and its entropy."""
    scaled = logits.to(torch.float32, copy=True).mul_(scales[:, None])
    largest = scaled.amax(-1)
    shifted = scaled.sub_(largest[:, None])
    weights = shifted.exp()
    total = weights.sum(-1)
    return largest + total.log(), total.log() - weights.mul_(shifted).sum(-1) / total


def _to_slopes(logits: Tensor, scales: Tensor, normalizers: Tensor, constant: Tensor, linear: Tensor | None) -> None:
    """Overwrites the logits with their gradients."""
    logprobs = logits.to(torch.float32, copy=True).mul_(scales).sub_(normalizers)
    factors = constant if linear is None else constant + linear * logprobs
    logits.copy_(logprobs.exp_().mul_(factors))


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Sums in float32: in bfloat16, the error would grow with the number of slices."""
    if left.is_cuda and left.dtype != torch.float32:
        if total is None:
            return torch.mm(left, right, out_dtype=torch.float32)
        return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    return (left @ right).float() if total is None else total.add_(left @ right)


def _over_whole_vocabulary(statistics: Tensor, group: ProcessGroup) -> tuple[Tensor, Tensor, Tensor]:
    """Combines the ranks' statistics of their shares, with one collective."""
    gathered = [torch.empty_like(statistics) for _ in range(group.size())]
    dist.all_gather(gathered, statistics, group)
    target_logits, normalizers, entropies = torch.stack(gathered, dim=1)
    normalizer = normalizers.logsumexp(0)
    masses = (normalizers - normalizer).exp()
    entropy = (masses * entropies - torch.xlogy(masses, masses)).sum(0)
    return target_logits.sum(0), normalizer, entropy


def _columns(targets: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a valid column of the logits for each target, and whether it is the target's own."""
    columns = targets.clamp(0, len(weight) - 1)
    return columns[:, None], columns == targets


def _slices(hidden: Tensor, weight: Tensor) -> Iterator[slice]:
    """The rows whose logits exist together."""
    return _runs(len(hidden) if len(weight) else 0, outputs.rows_at_once(len(weight), hidden.device))


def _blocks(logits: Tensor) -> Iterator[slice]:
    """The rows that are widened together. A GPU's fused kernel widens them in its registers."""
    return _runs(len(logits), len(logits) if logits.is_cuda else max(1, _IN_A_CPU_CACHE // logits.shape[1]))


def _runs(count: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, count, size))
