"""From hidden states to what an objective takes, in the same way for every backend."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.utils.checkpoint import checkpoint

from nrl_trainer.backends.tokens import Tokens

VALUE_HEAD = "score.weight"  # As transformers names a reward model's.
LOGITS_AT_ONCE = 2**25


def token_outputs(
    head: Callable[[Tensor, Tensor, Tensor], Tensor], hidden: Tensor, tokens: Tokens, width: int
) -> Tensor:
    """`head` turns hidden states, targets and temperatures into log-probs and entropies, by way of `width` logits each.

    The logits outweigh all other activations, so they exist a slice at a time and are made again for backward.
    """
    rows = max(1, LOGITS_AT_ONCE // width)
    parts = (each[tokens.learned].split(rows) for each in (hidden, tokens.targets, tokens.temperatures))
    return torch.cat([checkpoint(head, *slices, use_reentrant=False) for slices in zip(*parts, strict=True)])


def values(hidden: Tensor, tokens: Tokens, weight: Tensor) -> Tensor:
    """Of the state before each own token."""
    return torch.nn.functional.linear(hidden[tokens.learned].float(), weight.float())


def of_whole_pack(outputs: Tensor, tokens: Tokens, sharing: ProcessGroup | None) -> Tensor:
    """Where ranks split the samples, each gets all outputs, and the gradient reaches only its own.

    So a loss may look at whole replies, and the sum over the ranks is still its gradient.
    """
    if not sharing:
        return outputs
    own = outputs.new_zeros(tokens.learned_count, outputs.shape[1]).index_copy(
        0, tokens.places[tokens.learned], outputs
    )
    whole = own.detach().clone()
    dist.all_reduce(whole, group=sharing)
    return whole + (own - own.detach())
