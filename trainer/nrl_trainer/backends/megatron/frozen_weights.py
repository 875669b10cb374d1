"""The weights that a rank holds and its optimizer does not."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor, nn

from nrl_trainer.backends.megatron.mapping import Placement, RowBlock
from nrl_trainer.backends.optimizer_state import MOMENTS
from nrl_trainer.backends.protocol import TensorKind
from nrl_trainer.hub.weight_files import WeightHeaders
from nrl_trainer.weights.shards import Shard


def frozen_shards(placements: Mapping[Tensor, Placement]) -> list[Shard]:
    """The shards of the tensors that have no gradient: the routers' biases, and under LoRA the whole base model."""
    return [
        shard
        for tensor, placement in placements.items()
        if not tensor.requires_grad
        for block in placement.blocks
        for shard in shards_of_frozen(tensor, block)
    ]


def shards_of_frozen(tensor: Tensor, block: RowBlock) -> Iterator[Shard]:
    """Yields the shard of one block, unless that is empty. Every data-parallel rank has all of it."""
    if getattr(tensor, "allreduce", True):
        dp_rank = parallel_state.get_data_parallel_rank(with_context_parallel=True)
    else:  # Megatron's mark of an expert-parallel parameter.
        dp_rank = parallel_state.get_expert_data_parallel_rank()
    is_router_bias = not isinstance(tensor, nn.Parameter)  # Its rounding would choose other experts.
    for shard in block.shards(tensor.detach().view(-1), 0):
        yield replace(shard, is_replica=shard.is_replica or dp_rank > 0, keeps_dtype=is_router_bias)


class IdleTower:
    """This rank's share of a vision tower, which Megatron never runs.

    The engines have the tower, and FSDP2 trains it. So it goes into each weight sync, and into each checkpoint with
    moments for Adam, which lets a run change backends.
    """

    def __init__(self, files: WeightHeaders, prefix: str | None, device: torch.device, *, with_moments: bool) -> None:
        """Allocates some of the weights whose names begin with `prefix`. Without that, there is no tower."""
        shapes = {name: shape for name, shape in files.shapes().items() if prefix and name.startswith(prefix)}
        own_names = sorted(shapes)[dist.get_rank() :: dist.get_world_size()]
        kinds: list[TensorKind] = ["weight", *MOMENTS] if with_moments else ["weight"]
        self._shards = {
            kind: [
                Shard(name, shapes[name], (0,) * len(shapes[name]), torch.zeros(shapes[name], device=device))
                for name in own_names
            ]
            for kind in kinds
        }

    def shards(self, kind: TensorKind = "weight") -> list[Shard]:
        return self._shards.get(kind, [])

    def tensors(self, *kinds: TensorKind) -> list[Tensor]:
        return [shard.tensor for kind in kinds for shard in self.shards(kind)]
