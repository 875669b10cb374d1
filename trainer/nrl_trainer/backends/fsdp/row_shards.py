"""Which rows of a parameter a rank holds under FSDP2."""

import math
import zlib
from dataclasses import replace

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from nrl_trainer.models.hf_mapping import StoredWeight
from nrl_trainer.weights.shards import Shard, shard_of


def local_shard(stored: StoredWeight, parameter: Tensor, local_rows: Tensor) -> Shard | None:
    """This rank's shard of a weight, given its rows of `parameter`, or of that one's gradient or moment.

    Under hybrid sharding, the parameters are spread over the replicas as their owners, so that each saves an even share
    of a checkpoint.
    """
    shard = shard_of(stored, local_rows, first_row(parameter))
    if not shard:
        return None
    ranks_per_replica = _ranks_per_replica(parameter)
    replicas = dist.get_world_size() // ranks_per_replica
    owner = zlib.crc32(stored.source.encode()) % replicas if isinstance(parameter, DTensor) else 0
    # A buffer may hold integers, or a router's bias, whose rounding would choose other experts.
    is_buffer = not isinstance(parameter, DTensor)
    return replace(shard, is_replica=dist.get_rank() // ranks_per_replica != owner, keeps_dtype=is_buffer)


def first_row(parameter: Tensor) -> int:
    """The index of the first row that this rank holds."""
    ranks = _ranks_per_replica(parameter)
    if ranks == 1:
        return 0
    rows_per_rank = math.ceil(len(parameter) / ranks)
    return dist.get_rank() % ranks * rows_per_rank


def _ranks_per_replica(parameter: Tensor) -> int:
    """How many ranks split one replica of the parameter. They are neighbours. A buffer is not split."""
    return parameter.device_mesh.shape[-1] if isinstance(parameter, DTensor) else 1
