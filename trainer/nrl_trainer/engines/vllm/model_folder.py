"""A folder of links to a model's files, with the run's config.json in place of the stored one.

vLLM's `hf_overrides` sets attributes on a finished config, which can give another model than the trainer's.
"""

import json
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory

from nrl_api.schema.base import Json
from nrl_trainer.models import model_config

ORIGINAL = "original"  # A link to the model's own folder.
DEQUANTIZING_FORMAT = "nrl_dequantized"  # The `load_format` of a loader in `loaders.py`.
# With Mistral's own files beside it, vLLM would not read config.json.
_LEFT_OUT = ("config.json", "params.json", "consolidated*", ORIGINAL)


def config_for_vllm(model_path: str, options: model_config.LoadOptions) -> Json | None:
    """Returns the config.json with which vLLM computes what the trainer does, or None if the stored one will do."""
    document = model_config.edited_document(model_path, options)
    config = model_config.read(model_path, options)
    if config.model_type == "cohere2" and config.sliding_window:  # vLLM takes it for one token longer.
        stored_document, _ = config.get_config_dict(model_path)
        return {**(document or stored_document), "sliding_window": config.sliding_window - 1}
    return document


def create(model_path: str, config_document: Json) -> TemporaryDirectory[str]:
    """Returns the folder, which lasts as long as the result is kept."""
    folder = TemporaryDirectory(prefix="nrl-model-")
    original = Path(model_path).absolute()
    Path(folder.name, ORIGINAL).symlink_to(original)
    for file in original.iterdir():
        if not any(fnmatchcase(file.name, pattern) for pattern in _LEFT_OUT):
            Path(folder.name, file.name).symlink_to(file)
    Path(folder.name, "config.json").write_text(json.dumps(config_document))
    return folder
