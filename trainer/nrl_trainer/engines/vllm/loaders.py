"""Loaders that give vLLM a model's weights as the trainer reads them. They run in each worker.

vLLM uses one at the start, and when an engine with an adapter wakes.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader

from nrl_trainer.engines.vllm.model_folder import DEQUANTIZING_FORMAT, ORIGINAL
from nrl_trainer.engines.vllm.released_layout import LOAD_FORMAT, as_released
from nrl_trainer.hub import weight_files


class _DequantizingLoader(DefaultModelLoader):  # type: ignore[misc]
    """Reads a quantized checkpoint. The model is one of `model_folder.py`."""

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Tensor]]:
        with weight_files.opened(Path(model_config.model, ORIGINAL)) as files:
            yield from as_released(model_config.hf_config, ((name, files.read_whole(name)) for name in files.shapes()))


class _ReleasedLayoutLoader(DefaultModelLoader):  # type: ignore[misc]
    """Reads the files as vLLM does, also where transformers has saved them."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(replace(load_config, load_format="auto"))  # It finds the files by the format's name.

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Tensor]]:
        return as_released(model_config.hf_config, super().get_all_weights(model_config, model))


def register() -> None:
    register_model_loader(DEQUANTIZING_FORMAT)(_DequantizingLoader)
    register_model_loader(LOAD_FORMAT)(_ReleasedLayoutLoader)
