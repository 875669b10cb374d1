"""The output layer and the softmax as one operation, with the gradient worked out by hand.

Autograd would make a dozen float32 tensors of the logits' size. Here the logits exist a slice at a time, in the
weights' precision, and are made again for the backward pass. Ranks may split the vocabulary, and never gather logits.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from nrl_trainer.backends import compiling, outputs

_IN_A_CPU_CACHE = 2**19  # Float32 numbers.


def logprobs_and_entropies(
    hidden: Tensor,  # [target, width]
    weight: Tensor,  # [vocabulary, width]
    targets: Tensor,  # [target]
    scales: Tensor,  # [target]
    entropy_grad: bool,
    tp_group: ProcessGroup | None = None,
) -> Tensor:
    """Returns [target, 2], with the log-prob and the entropy. The entropy has a gradient only with `entropy_grad`.

    `scales` multiply each row's logits. With a `tp_group`, `weight` has this rank's shard of the vocabulary, `targets`
    count from its first row, and the gradient of `hidden` is this rank's term of a sum.
    """
    apply: Callable[..., Tensor] = _FusedLogprobs.apply
    return apply(hidden, weight, targets, scales, entropy_grad, tp_group)


class _FusedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        scales: Tensor,
        entropy_grad: bool,
        tp_group: ProcessGroup | None,
    ) -> Tensor:
        # For each row: the target's scaled logit, the log of the softmax's denominator, and the entropy.
        statistics = hidden.new_zeros(3, len(hidden), dtype=torch.float32)
        target_logits, logsumexps, entropies = statistics
        if not len(weight):  # This rank has only the vocabulary's padding.
            logsumexps.fill_(-torch.inf)
        summarize = compiling.for_device(_logsumexp_and_entropy, hidden.device)
        # The slices go in reverse, so the logits that are left at the end are those that the backward pass needs first.
        ctx.logits = None
        for rows in reversed(_logit_slices(hidden, weight)):
            ctx.logits = None  # Freed before the next are made.
            ctx.logits = hidden[rows] @ weight.T
            columns, is_local = _target_columns(targets[rows], weight)
            target_logits[rows] = ctx.logits.gather(1, columns)[:, 0] * (scales[rows] * is_local)
            for block in _float32_blocks(ctx.logits):
                logsumexps[rows][block], entropies[rows][block] = summarize(ctx.logits[block], scales[rows][block])
        if tp_group:
            target_logits, logsumexps, entropies = _combine_over_tp(statistics, tp_group)
        logprobs = target_logits - logsumexps
        ctx.save_for_backward(hidden, weight, targets, scales, logsumexps, logprobs, entropies)
        ctx.entropy_grad = entropy_grad
        return torch.stack([logprobs, entropies], dim=1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, scales, logsumexps, logprobs, entropies = ctx.saved_tensors
        # A logit of log-prob l and probability p has the gradient p × (constant + linear × l), since the entropy H has
        # the derivative −p (l + H). The target's logit has `grad_logprobs` more.
        grad_logprobs = grad_output[:, 0] * scales
        linear = -grad_output[:, 1] * scales if ctx.entropy_grad else torch.zeros_like(scales)
        constant = linear * entropies - grad_logprobs
        grad_target_logits = logprobs.exp() * (constant + linear * logprobs) + grad_logprobs

        overwrite_with_grads = compiling.for_device(_overwrite_with_grads, hidden.device)
        needs_grad_weight = ctx.needs_input_grad[1]
        grad_hidden = torch.zeros_like(hidden)
        grad_weight = None
        for rows in _logit_slices(hidden, weight):
            logits = hidden[rows] @ weight.T if ctx.logits is None else ctx.logits
            ctx.logits = None
            for block in _float32_blocks(logits):
                overwrite_with_grads(
                    logits[block],
                    scales[rows][block, None],
                    logsumexps[rows][block, None],
                    constant[rows][block, None],
                    linear[rows][block, None] if ctx.entropy_grad else None,
                )
            # From here on, `logits` holds their gradients.
            columns, is_local = _target_columns(targets[rows], weight)
            column_grads = torch.where(is_local, grad_target_logits[rows], logits.gather(1, columns)[:, 0])
            logits.scatter_(1, columns, column_grads[:, None].to(logits.dtype))
            torch.mm(logits, weight, out=grad_hidden[rows])
            if needs_grad_weight:
                grad_weight = _add_product(grad_weight, logits.T, hidden[rows])
            del logits
        if needs_grad_weight:
            grad_weight = torch.zeros_like(weight) if grad_weight is None else grad_weight.to(weight.dtype)
        return grad_hidden, grad_weight, None, None, None, None


def _logsumexp_and_entropy(logits: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    scaled = logits.to(torch.float32, copy=True).mul_(scales[:, None])
    largest = scaled.amax(-1)
    shifted = scaled.sub_(largest[:, None])
    exponentials = shifted.exp()
    total = exponentials.sum(-1)
    return largest + total.log(), total.log() - exponentials.mul_(shifted).sum(-1) / total


def _overwrite_with_grads(
    logits: Tensor, scales: Tensor, logsumexps: Tensor, constant: Tensor, linear: Tensor | None
) -> None:
    logprobs = logits.to(torch.float32, copy=True).mul_(scales).sub_(logsumexps)
    factors = constant if linear is None else constant + linear * logprobs
    logits.copy_(logprobs.exp_().mul_(factors))


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Returns `total + left @ right` in float32. In bfloat16, the error would grow with the number of slices."""
    if left.is_cuda and left.dtype != torch.float32:
        if total is None:
            return torch.mm(left, right, out_dtype=torch.float32)
        return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    return (left @ right).float() if total is None else total.add_(left @ right)


def _combine_over_tp(statistics: Tensor, tp_group: ProcessGroup) -> tuple[Tensor, Tensor, Tensor]:
    """Turns the statistics of each rank's shard into those of the whole vocabulary, with one collective."""
    gathered = [torch.empty_like(statistics) for _ in range(tp_group.size())]
    dist.all_gather(gathered, statistics, tp_group)
    target_logits, logsumexps, entropies = torch.stack(gathered, dim=1)  # Each is [rank, target].
    logsumexp = logsumexps.logsumexp(0)
    masses = (logsumexps - logsumexp).exp()
    entropy = (masses * entropies - torch.xlogy(masses, masses)).sum(0)
    return target_logits.sum(0), logsumexp, entropy


def _target_columns(targets: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a valid column of the logits for each target, and whether the target is in this rank's shard."""
    columns = targets.clamp(0, len(weight) - 1)
    return columns[:, None], columns == targets


def _logit_slices(hidden: Tensor, weight: Tensor) -> list[slice]:
    """The rows whose logits exist together."""
    if not len(weight):
        return []
    return _even_slices(len(hidden), outputs.rows_at_once(len(weight), hidden.device))


def _float32_blocks(logits: Tensor) -> list[slice]:
    """The rows that are widened to float32 together. A GPU's fused kernel widens them in its registers."""
    block_rows = len(logits) if logits.is_cuda else max(1, _IN_A_CPU_CACHE // logits.shape[1])
    return _even_slices(len(logits), block_rows)


def _even_slices(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]
