"""From hidden states to what an objective takes, in the same way for every backend."""

from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.utils.checkpoint import checkpoint

from nrl_trainer.backends.packed_batch import Targets
from nrl_trainer.hub.weight_files import WeightFileReader
from nrl_trainer.weights.shards import Shard

VALUE_HEAD = "score.weight"  # As transformers names a reward model's.
# Each slice of logits reads the whole output layer, which a GPU does no faster than it multiplies a few hundred rows.
LOGITS_AT_ONCE = {"cpu": 2**25, "cuda": 2**28}
_ROW_MULTIPLE = 128  # The height of a matrix kernel's tile.
_AUTOGRAD_COPIES = 8  # Float32 tensors of the logits' size, where autograd works out the gradient.


def to_load(pieces: Iterable[Shard], files: WeightFileReader) -> list[Shard]:
    """Those that come from the files. A critic's values begin at zero, unless its files are a reward model's."""
    return [piece for piece in pieces if piece.name != VALUE_HEAD or files.holds(piece.name, piece.global_shape)]


def rows_at_once(width: int, device: torch.device) -> int:
    """How many tokens make up a slice, if each has `width` logits."""
    rows = max(1, LOGITS_AT_ONCE[device.type] // max(1, width))
    return rows - rows % _ROW_MULTIPLE if device.type == "cuda" and rows > _ROW_MULTIPLE else rows


def token_outputs(
    head: Callable[[Tensor, Tensor, Tensor], Tensor], hidden: Tensor, targets: Targets, width: int
) -> Tensor:
    """`head` turns hidden states, targets and temperatures into log-probs and entropies, by way of `width` logits each.

    The logits outweigh all other activations, so they exist a slice at a time and are made again for backward.
    """
    rows = rows_at_once(width * _AUTOGRAD_COPIES if hidden.is_cuda else width, hidden.device)
    parts = (each.split(rows) for each in (hidden.index_select(0, targets.rows), targets.tokens, targets.temperatures))
    return torch.cat([checkpoint(head, *slices, use_reentrant=False) for slices in zip(*parts, strict=True)])


def values(hidden: Tensor, targets: Targets, weight: Tensor) -> Tensor:
    """Of the state before each own token."""
    return torch.nn.functional.linear(hidden.index_select(0, targets.rows).float(), weight.float())


def of_whole_pack(outputs: Tensor, targets: Targets, sharing: ProcessGroup | None) -> Tensor:
    """Where ranks split the samples, each gets all outputs, and the gradient reaches only its own.

    So a loss may look at whole replies, and the sum over the ranks is still its gradient.
    """
    if not sharing:
        return outputs
    own = outputs.new_zeros(targets.total, outputs.shape[1]).index_copy(0, targets.places, outputs)
    whole = own.detach().clone()
    dist.all_reduce(whole, group=sharing)
    return whole + (own - own.detach())
