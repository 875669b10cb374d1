"""Turns hidden states into the outputs that an objective takes, in the same way for every backend."""

from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.utils.checkpoint import checkpoint

from nrl_trainer.backends.packed_batch import LossTargets
from nrl_trainer.hub.weight_files import WeightFileReader
from nrl_trainer.models import reward_models
from nrl_trainer.weights.shards import Shard

VALUE_HEAD = reward_models.HEAD
# Each slice of logits reads the whole output layer, which a GPU does no faster than it multiplies a few hundred rows.
LOGITS_AT_ONCE = {"cpu": 2**25, "cuda": 2**28}
_ROW_MULTIPLE = 128  # The height of a matrix kernel's tile.
_AUTOGRAD_COPIES = 8  # Float32 tensors of the logits' size, where autograd works out the gradient.


def shards_to_load(shards: Iterable[Shard], files: WeightFileReader) -> list[Shard]:
    """The shards that come from the files. A critic's head begins at zero, unless its files are a reward model's."""
    return [shard for shard in shards if shard.name != VALUE_HEAD or files.holds(shard.name, shard.global_shape)]


def rows_at_once(width: int, device: torch.device) -> int:
    """How many tokens make up a slice, if each has `width` logits."""
    rows = max(1, LOGITS_AT_ONCE[device.type] // max(1, width))
    if device.type == "cuda" and rows > _ROW_MULTIPLE:
        rows -= rows % _ROW_MULTIPLE
    return rows


def autograd_rows_at_once(vocab_size: int, device: torch.device) -> int:
    """How many tokens make up a slice whose gradient autograd works out."""
    return rows_at_once(vocab_size * _AUTOGRAD_COPIES if device.type == "cuda" else vocab_size, device)


def logprobs_by_autograd(
    head: Callable[[Tensor, Tensor, Tensor], Tensor], hidden: Tensor, targets: LossTargets, vocab_size: int
) -> Tensor:
    """Returns [loss token, 2], with the log-prob and the entropy, for a head that `fused_logprobs` cannot compute.

    `head` makes those of hidden states, target tokens and temperatures. Its logits outweigh all other activations, so
    they exist a slice at a time, and are made again for the backward pass.
    """
    rows = autograd_rows_at_once(vocab_size, hidden.device)
    slices = zip(
        hidden.index_select(0, targets.rows).split(rows),
        targets.tokens.split(rows),
        targets.temperatures.split(rows),
        strict=True,
    )
    return torch.cat([checkpoint(head, *arguments, use_reentrant=False) for arguments in slices])


def critic_values(hidden: Tensor, targets: LossTargets, weight: Tensor) -> Tensor:
    """Returns [loss token, 1], with the value of the state before each loss token. `hidden` is [token, width]."""
    return torch.nn.functional.linear(hidden.index_select(0, targets.rows).float(), weight.float())


def gather_over_cp(outputs: Tensor, targets: LossTargets, cp_group: ProcessGroup | None) -> Tensor:
    """Gives each context-parallel rank the outputs of the whole micro-batch. The gradient reaches only its own.

    So a loss may look at whole completions, and the sum over the ranks is still its gradient.
    """
    if not cp_group:
        return outputs
    local = outputs.new_zeros(targets.total, outputs.shape[1]).index_copy(0, targets.loss_indices, outputs)
    gathered = local.detach().clone()
    dist.all_reduce(gathered, group=cp_group)
    return gathered + (local - local.detach())
