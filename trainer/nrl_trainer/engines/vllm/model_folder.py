"""A folder of links to a model's files, with the run's config.json in place of the stored one.

vLLM's `hf_overrides` sets attributes on a finished config, which can give another model than the trainer's.
"""

import json
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory

from nrl_api.schema.base import Json

# With Mistral's own files beside it, vLLM would not read config.json.
_LEFT_OUT = ("config.json", "params.json", "consolidated*")


def create(model_path: str, config_document: Json) -> TemporaryDirectory[str]:
    """Returns the folder, which lasts as long as the result is kept."""
    folder = TemporaryDirectory(prefix="nrl-model-")
    for file in Path(model_path).absolute().iterdir():
        if not any(fnmatchcase(file.name, pattern) for pattern in _LEFT_OUT):
            Path(folder.name, file.name).symlink_to(file)
    Path(folder.name, "config.json").write_text(json.dumps(config_document))
    return folder
