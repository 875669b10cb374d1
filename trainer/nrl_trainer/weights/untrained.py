"""The weights of a multimodal model that the trainer never loads. An export copies them from the model's files."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from nrl_trainer.hub import weight_files
from nrl_trainer.hub.weight_files import HEAD, WeightFileReader
from nrl_trainer.models.architecture import is_multimodal
from nrl_trainer.weights.sender import merged_over_ranks
from nrl_trainer.weights.shards import Shard

GetShards = Callable[[], list[Shard]]


@contextmanager
def with_untrained_weights(get_shards: GetShards, model_path: str, hf_config: Any) -> Iterator[GetShards]:
    """Yields a function that returns the trained shards and the untrained ones. All ranks call this together."""
    if not is_multimodal(hf_config):
        yield get_shards
        return
    trained_names = merged_over_ranks({shard.name: shard.global_shape for shard in get_shards()})
    with weight_files.opened(Path(model_path)) as files:
        untrained = _untrained_shards(files, trained_names)
        yield lambda: get_shards() + untrained


def _untrained_shards(files: WeightFileReader, trained_names: Collection[str]) -> list[Shard]:
    """Returns a whole shard for each other tensor of the files, such as a vision tower's. Rank 0 reads them.

    An output layer that is not among the trained weights is tied to the embedding, and its stored copy is stale.
    """
    return [
        Shard(
            name,
            shape,
            offsets=(0,) * len(shape),
            tensor=torch.empty(shape, dtype=files.dtype(name), device="meta"),
            is_replica=dist.get_rank() > 0,
            compute=partial(files.read_whole, name),
            keeps_dtype=True,
        )
        for name, shape in files.shapes().items()
        if name not in trained_names and not name.endswith(HEAD)
    ]
