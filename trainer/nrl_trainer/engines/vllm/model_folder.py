"""A folder of links to a model's files, with the run's config.json in place of the stored one.

vLLM's `hf_overrides` sets attributes on a finished config, which can give another model than the trainer's.
"""

import json
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from nrl_api.schema.base import Json
from nrl_trainer.models import model_config

ORIGINAL = "original"  # A link to the model's own folder.
DEQUANTIZING_FORMAT = "nrl_dequantized"  # The `load_format` of a loader in `loaders.py`.
# With Mistral's own files beside it, vLLM would not read config.json.
_MISTRAL_CONFIG = "params.json"
_LEFT_OUT = ("config.json", _MISTRAL_CONFIG, "consolidated*", ORIGINAL)


def config_for_vllm(model_path: str, options: model_config.LoadOptions) -> Json | None:
    """Returns the config.json with which vLLM computes what the trainer does, or None if the stored one will do."""
    config = model_config.read(model_path, options)
    document = model_config.edited_document(model_path, options)
    corrections = _corrections(config.get_text_config())
    if not (document or corrections or Path(model_path, _MISTRAL_CONFIG).exists()):
        return None
    document = document or config.get_config_dict(model_path)[0]
    if "text_config" in document:
        return {**document, "text_config": document["text_config"] | corrections}
    return {**document, **corrections}


def _corrections(config: Any) -> Json:
    """Returns the keys that vLLM needs for a language model, since it reads its config otherwise than transformers."""
    if config.model_type == "cohere2" and config.sliding_window:  # It takes the window for one token longer.
        return {"sliding_window": config.sliding_window - 1}
    if config.model_type == "ministral3":
        rope = config.rope_parameters
        length = {"original_max_position_embeddings": rope["original_max_position_embeddings"]}
        return {"llama_4_scaling": {"beta": rope["llama_4_scaling_beta"], **length}}
    return {}


def create(model_path: str, config_document: Json) -> TemporaryDirectory[str]:
    """Returns the folder, which lasts as long as the result is kept."""
    folder = TemporaryDirectory(prefix="nrl-model-")
    original = Path(model_path).absolute()
    Path(folder.name, ORIGINAL).symlink_to(original)
    left_out = (*_LEFT_OUT, "tekken.json") if (original / "tokenizer.json").exists() else _LEFT_OUT
    for file in original.iterdir():
        if not any(fnmatchcase(file.name, pattern) for pattern in left_out):
            Path(folder.name, file.name).symlink_to(file)
    Path(folder.name, "config.json").write_text(json.dumps(config_document))
    return folder
