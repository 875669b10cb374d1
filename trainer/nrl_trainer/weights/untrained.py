"""The weights that the trainer never loads: a wrapper's towers, and layers for multi-token prediction.

An export copies them from the model's files.
"""

import re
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
_FURTHER_LAYERS_KEYS = ("num_nextn_predict_layers", "num_mtp_layers")


@contextmanager
def with_untrained_weights(get_shards: GetShards, model_path: str, hf_config: Any) -> Iterator[GetShards]:
    """Yields a function that returns the trained shards and the untrained ones. All ranks call this together."""
    if not (is_multimodal(hf_config) or _may_predict_further_tokens(hf_config)):
        yield get_shards  # The model's files need not be there any more.
        return
    trained_names = merged_over_ranks({shard.name: shard.global_shape for shard in get_shards()})
    with weight_files.opened(Path(model_path)) as files:
        untrained = _whole_shards(files, untrained_names(files, trained_names, hf_config))
        yield lambda: get_shards() + untrained


def untrained_names(files: WeightFileReader, trained_names: Collection[str], hf_config: Any) -> set[str]:
    """Returns the tensors of the files that an export must copy."""
    if is_multimodal(hf_config):
        # An output layer that is not among the trained weights is tied to the embedding, and its copy is stale.
        return {name for name in files.shapes() if name not in trained_names and not name.endswith(HEAD)}
    return {name for name in files.shapes() if _predicts_further_tokens(name, hf_config)}


def _may_predict_further_tokens(hf_config: Any) -> bool:
    has_such_layers = any(getattr(hf_config, key, 0) for key in _FURTHER_LAYERS_KEYS)
    return has_such_layers or hf_config.model_type.startswith(("qwen3_next", "qwen3_5"))  # Their configs need not say.


def _predicts_further_tokens(name: str, hf_config: Any) -> bool:
    """Whether the weight is for multi-token prediction. DeepSeek and GLM number those layers on from the last."""
    layer = re.match(r"model\.layers\.(\d+)\.", name)
    return name.startswith("mtp.") or bool(layer and int(layer[1]) >= hf_config.num_hidden_layers)


def _whole_shards(files: WeightFileReader, names: set[str]) -> list[Shard]:
    """Returns a shard for each of these tensors of the files. Rank 0 reads them."""
    shapes = files.shapes()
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
        for name, shape in shapes.items()
        if name in names
    ]
