"""Turns weights that transformers has saved into the names and shapes of the released files, which vLLM expects."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

MODEL_TYPES = ("gemma3", "qwen3_vl_moe")  # For all others, the two are the same, or vLLM reads both.
LOAD_FORMAT = "nrl_released_layout"  # That of a loader in `loaders.py`.
_GEMMA_TOWER = re.compile(r"\bvision_tower\.(?!vision_model\.)")
# For each of Qwen3-VL's stacks of experts, the axis on which transformers has the model's width.
_WIDTH_AXES = {"gate_up_proj": 2, "down_proj": 1}


def as_released(config: Any, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Yields the weights of the model with this transformers config. Those of released files stay as they are."""
    for name, weight in weights:
        if config.model_type == "gemma3":
            yield _GEMMA_TOWER.sub("vision_tower.vision_model.", name), weight
        elif config.model_type == "qwen3_vl_moe" and (axis := _WIDTH_AXES.get(name.rpartition(".experts.")[2])):
            yield name, weight.mT if weight.shape[axis] == config.text_config.hidden_size else weight
        else:
            yield name, weight
