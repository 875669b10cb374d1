"""The outputs that need all of a token's logits on one rank: those under top-p or top-k, and for a teacher.

A teacher's log-probs are held against the policy's at a temperature of 1, for the sampled token and for the teacher's
likeliest ones.

Under top-p or top-k, a sampled token's log-prob is renormalized over a set of n tokens: itself, and the n − 1 likeliest
others.

- n is the number that the engine kept. If the trainer counted for itself, rounding or an earlier update of the step
  could move a likely token across the limit of top-p, and the ratio to the old policy would jump.
- Only where the engine has not counted, because it kept many, the trainer applies the filter itself. A token at the
  limit then has little of the mass.
- The sampled token is always in the set, so its log-prob is finite even if the trainer ranks it below the limit.

With the engine's weights, that set is the engine's own. With other weights, its mass changes continuously with them.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nrl_trainer.algorithms import distillation
from nrl_trainer.backends.outputs import autograd_rows_at_once
from nrl_trainer.backends.packed_batch import LossTargets
from nrl_trainer.devices import upload
from nrl_trainer.models import top_tokens
from nrl_trainer.samples import Completion, Sample, SamplingFilter


class _Targets(NamedTuple):
    """What is known of some loss tokens. Each tensor has a row for each."""

    tokens: Tensor
    temperatures: Tensor
    top_ps: Tensor
    top_ks: Tensor
    kept_counts: Tensor  # The engine's, or 0.
    teacher_tokens: Tensor  # [token, the teacher's top-k]


def are_needed(samples: Sequence[Sample]) -> bool:
    """Whether a micro-batch needs more than `fused_logprobs` can compute."""
    for sample in samples:
        completion = sample.completion
        scores = completion.scores
        if completion.sampling_filter or (scores and (scores.top_k or completion.temperature != 1)):
            return True
    return False


def outputs(
    head: Callable[[Tensor], Tensor],
    hidden: Tensor,
    samples: Sequence[Sample],
    targets: LossTargets,
    vocab_size: int,
    entropy_grad: bool,
) -> Tensor:
    """Returns a row for each of this rank's loss tokens, with the columns of `objectives.TokenOutputs`.

    `hidden` is [loss token, width], of which `head` makes the logits of the whole vocabulary. Those exist a slice at a
    time, and are made again for the backward pass.
    """
    rows = autograd_rows_at_once(vocab_size, hidden.device)
    columns = (hidden, *_targets([sample.completion for sample in samples], targets))
    compute = partial(_outputs_of_slice, head, entropy_grad)
    slices = zip(*(column.split(rows) for column in columns), strict=True)
    return torch.cat([checkpoint(compute, *arguments, use_reentrant=False) for arguments in slices])


def _targets(completions: Sequence[Completion], targets: LossTargets) -> _Targets:
    """Picks out this rank's loss tokens from those of the whole micro-batch."""

    def of_this_rank(values: Iterable[float], dtype: torch.dtype) -> Tensor:
        return upload(torch.tensor(list(values), dtype=dtype), targets.tokens.device)[targets.loss_indices]

    filters = []
    counts: list[int] = []
    for completion in completions:
        filters += [completion.sampling_filter or SamplingFilter()] * completion.num_loss_tokens
        reported = completion.kept_counts or [0] * len(completion.tokens)
        counts += reported if completion.loss_mask is None else compress(reported, completion.loss_mask)
    teacher_tokens = upload(distillation.top_tokens(completions), targets.tokens.device)
    return _Targets(
        targets.tokens,
        targets.temperatures,
        top_ps=of_this_rank((token_filter.top_p for token_filter in filters), torch.float32),
        top_ks=of_this_rank((token_filter.top_k for token_filter in filters), torch.long),
        kept_counts=of_this_rank(counts, torch.long),
        teacher_tokens=teacher_tokens[targets.loss_indices],
    )


def _outputs_of_slice(head: Callable[[Tensor], Tensor], entropy_grad: bool, hidden: Tensor, *columns: Tensor) -> Tensor:
    targets = _Targets(*columns)
    logits = head(hidden).float()
    all_logprobs = (logits / targets.temperatures[:, None]).log_softmax(-1)
    unfiltered_logprobs = all_logprobs.gather(1, targets.tokens[:, None])
    logprobs = unfiltered_logprobs - _log_kept_mass(all_logprobs, unfiltered_logprobs, targets)
    if not entropy_grad:
        all_logprobs = all_logprobs.detach()
    entropies = -(all_logprobs.exp() * all_logprobs).sum(-1, keepdim=True)
    scored_tokens = torch.cat([targets.tokens[:, None], targets.teacher_tokens], 1)
    plain_logprobs = logits.gather(1, scored_tokens) - logits.logsumexp(-1, keepdim=True)
    return torch.cat([logprobs, entropies, unfiltered_logprobs, plain_logprobs], 1)


def _log_kept_mass(all_logprobs: Tensor, target_logprobs: Tensor, targets: _Targets) -> Tensor:
    """Returns [token, 1], with the log of the probability of each token's set. Without a filter that is 0."""
    is_filtered = (targets.top_ps < 1) | (targets.top_ks > 0)
    if not is_filtered.any():
        return torch.zeros_like(target_logprobs)
    with torch.no_grad():
        counts = targets.kept_counts.clamp(1, all_logprobs.shape[1])
        uncounted = is_filtered & (targets.kept_counts == 0)
        descending = all_logprobs[uncounted].sort(dim=-1, descending=True).values
        counts[uncounted] = top_tokens.kept_counts(descending, targets.top_ps[uncounted], targets.top_ks[uncounted])
        others = all_logprobs.scatter(1, targets.tokens[:, None], -torch.inf)
        likeliest_others = others.topk(int(counts.max()) - 1).indices
        is_dropped = torch.arange(likeliest_others.shape[1], device=counts.device) >= counts[:, None] - 1
    other_logprobs = all_logprobs.gather(1, likeliest_others).masked_fill(is_dropped, -torch.inf)
    log_mass = torch.cat([target_logprobs, other_logprobs], 1).logsumexp(-1, keepdim=True)
    return log_mass * is_filtered[:, None]
