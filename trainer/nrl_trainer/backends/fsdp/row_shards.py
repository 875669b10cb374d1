"""Which rows of a weight a rank holds under FSDP2."""

import math
import zlib
from dataclasses import replace

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from nrl_trainer.models.hf_mapping import StoredWeight
from nrl_trainer.weights.shards import Shard, shard_of


def held(stored: StoredWeight, whole: Tensor, shard: Tensor) -> Shard | None:
    """What this rank has of a weight, given its shard of `whole`, or of the gradient or a moment of that.

    Replicas take turns to speak for the parameters, so that each saves an even share of a checkpoint.
    """
    piece = shard_of(stored, shard, first_row(whole))
    replicas = dist.get_world_size() // _shards(whole)
    speaker = zlib.crc32(stored.source.encode()) % replicas if isinstance(whole, DTensor) else 0
    return piece and replace(piece, is_replica=dist.get_rank() // _shards(whole) != speaker)


def first_row(whole: Tensor) -> int:
    shards = _shards(whole)
    return dist.get_rank() % shards * math.ceil(len(whole) / shards) if shards > 1 else 0


def _shards(whole: Tensor) -> int:
    """The ranks that split one replica of it. They are neighbours, and each has all of a buffer."""
    return whole.device_mesh.shape[-1] if isinstance(whole, DTensor) else 1
