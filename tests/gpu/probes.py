"""What these tests run inside a rank. The first argument is the actor."""

from contextlib import ExitStack
from dataclasses import replace

import torch

from tests.simulated_gpu.counters import counting


def state(rank, contents):
    """The shards that a checkpoint would hold, as arrays."""
    shards = [
        replace(shard, tensor=shard.tensor.detach().to("cpu", copy=True).numpy())
        for shards in rank.model_state.checkpoint_shards(contents)
        for shard in shards
    ]
    rank.model_state.offload_idle_state()
    return shards


def bytes_on_device(_rank):
    return torch.cuda.memory_allocated()


def start_counting(rank):
    rank.counting = ExitStack()
    rank.counts = rank.counting.enter_context(counting())


def stop_counting(rank):
    rank.counting.close()
    return rank.counts
