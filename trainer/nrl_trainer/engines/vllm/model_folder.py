"""A folder of links to a model's files, with the run's config.json in place of the stored one.

vLLM's `hf_overrides` sets attributes on a finished config, which can give another model than the trainer's.
"""

import json
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory

from nrl_api.schema.base import Json

ORIGINAL = "original"  # A link to the model's own folder.
DEQUANTIZING_FORMAT = "nrl_dequantized"  # The `load_format` of `dequantizing_loader.py`.
# With Mistral's own files beside it, vLLM would not read config.json.
_LEFT_OUT = ("config.json", "params.json", "consolidated*", ORIGINAL)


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
