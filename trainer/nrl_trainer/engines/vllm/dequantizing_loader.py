"""A loader that gives vLLM the weights of a quantized checkpoint as the trainer reads them. It runs in each worker."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader

from nrl_trainer.engines.vllm.model_folder import DEQUANTIZING_FORMAT, ORIGINAL
from nrl_trainer.hub import weight_files


class _DequantizingLoader(DefaultModelLoader):  # type: ignore[misc]
    """vLLM uses it at the start, and when an engine with an adapter wakes. The model is one of `model_folder.py`."""

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Tensor]]:
        with weight_files.opened(Path(model_config.model, ORIGINAL)) as files:
            for name in files.shapes():
                yield name, files.read_whole(name)


def register() -> None:
    register_model_loader(DEQUANTIZING_FORMAT)(_DequantizingLoader)
