"""Runs the Python files that come with a model, for `model.trustRemoteCode`.

transformers is only ever given the model's folder, which for a hub model is the snapshot of the pinned commit. So the
code is that commit's, as long as no `auto_map` names another place.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_api.schema.cel import leaves

ONLY_THE_POLICY = "needs its own code, which only spec.model may run; choose another model"
FIELD = "spec.model.trustRemoteCode"
_OWN_CLASS = re.compile(r"(?!.*--)[\w-]+\.\w+")  # With two dashes, it begins with the name of a repository.
_MODEL_ENTRY = "AutoModelForCausalLM"
# By the model's folder. Only `read_config` adds to it, so no other config leads to remote code.
_model_classes: dict[str, Any] = {}


class RemoteCodeNeededError(UserError):
    """A model cannot be read without code that the run does not trust."""


def read_config(path: str) -> Any:
    """Returns the config of the model in `path`, and imports the model's own classes if it has any."""
    from transformers import AutoConfig
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    with importing(path):
        config = AutoConfig.from_pretrained(path, trust_remote_code=True)
        if reference := (getattr(config, "auto_map", None) or {}).get(_MODEL_ENTRY):
            _model_classes[config.name_or_path] = get_class_from_dynamic_module(reference, path)
    return config


def model_class(config: Any) -> Any:
    """Returns the model's own class if the config has been read with trust, and otherwise None."""
    return _model_classes.get(config.name_or_path) if hasattr(config, "auto_map") else None


@contextmanager
def importing(path: str) -> Iterator[None]:
    """Surrounds a call of transformers that has `trust_remote_code=True` for the folder `path`."""
    from huggingface_hub.utils import WeakFileLock
    from transformers.utils import HF_MODULES_CACHE

    _require_own_code(Path(path))
    # transformers copies the code into this cache first, where one rank could import what another is still writing.
    Path(HF_MODULES_CACHE).mkdir(parents=True, exist_ok=True)
    with WeakFileLock(Path(HF_MODULES_CACHE, "nrl.lock")):
        try:
            yield
        except (ImportError, SyntaxError, AttributeError) as error:
            hint = "add what it needs to the image, or remove this field if transformers knows the model"
            raise UserError(f"{FIELD}: cannot import the model's code: {one_line(str(error), 300)}; {hint}") from None


def _require_own_code(folder: Path) -> None:
    for file in sorted(folder.glob("*config*.json")):
        for reference in _class_references(file):
            if not _OWN_CLASS.fullmatch(reference):
                raise UserError(
                    f"{FIELD}: the auto_map in {file.name} names {one_line(reference, 200)}, which is not among the "
                    "model's own files, so no commit pins it; copy that code into a copy of the model"
                )


def _class_references(file: Path) -> Iterator[str]:
    """Yields the classes of every `auto_map` in a JSON file. A tokenizer's entry is a list, which may have a null."""
    document = json.loads(file.read_bytes())
    for key, value in leaves(document if isinstance(document, dict) else {}).items():
        if "auto_map" in key.split("."):
            yield from (str(item) for item in (value if isinstance(value, list) else [value]) if item)
