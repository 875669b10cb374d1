"""The one way to read a run's model config, so that the preflight, the trainer, the engines and the export agree."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nrl_api.schema.base import Json
from nrl_api.spec.training import Model
from nrl_trainer.hub import quantized_weights
from nrl_trainer.models import config_overrides, remote_code


@dataclass(frozen=True)
class LoadOptions:
    """How a run wants a model's files to be read."""

    overrides: Json = field(default_factory=dict)
    trusts_remote_code: bool = False
    keeps_quantization: bool = False  # Otherwise the weights of a quantized model are read as bfloat16.

    @classmethod
    def of(cls, model: Model) -> "LoadOptions":
        return cls(model.config_overrides or {}, bool(model.trust_remote_code))


def read(path: str, options: LoadOptions) -> Any:
    """Returns the transformers config of the model in the folder `path`, as the run uses it."""
    stored = _stored_config(path, options)
    if not _needs_edit(path, options):
        return stored
    return config_overrides.build(stored, _edited_document(path, stored, options), options.overrides)


def edited_document(path: str, options: LoadOptions) -> Json | None:
    """Returns the config.json for a library that reads the file itself, or None if the stored one will do."""
    if not _needs_edit(path, options):
        return None
    return _edited_document(path, _stored_config(path, options), options)


def read_tokenizer(path: str, options: LoadOptions) -> Any:
    from transformers import AutoTokenizer

    with remote_code.importing(path) if options.trusts_remote_code else nullcontext():
        # Mistral's own tokenizer, which it would take beside a tekken.json, has no chat template and no offsets.
        return AutoTokenizer.from_pretrained(path, trust_remote_code=options.trusts_remote_code, mistral_format=False)


def dequantizes(path: str, options: LoadOptions) -> bool:
    """Whether the weights must be read through `weight_files`, since the run's config has no quantization."""
    return not options.keeps_quantization and bool(quantized_weights.settings_of(Path(path)))


def _needs_edit(path: str, options: LoadOptions) -> bool:
    return bool(options.overrides) or dequantizes(path, options)


def _stored_config(path: str, options: LoadOptions) -> Any:
    from transformers import AutoConfig

    if options.trusts_remote_code:
        return remote_code.read_config(path)
    config = AutoConfig.from_pretrained(path, trust_remote_code=False)
    vars(config).pop("auto_map", None)  # The run uses none of that code, and its export has none.
    return config


def _edited_document(path: str, stored: Any, options: LoadOptions) -> Json:
    document, _ = stored.get_config_dict(path)
    if not options.trusts_remote_code:
        document.pop("auto_map", None)
    edited = config_overrides.edit(document, stored, options.overrides)
    if dequantizes(path, options):
        for section in (edited, edited.get("text_config") or {}):
            section.pop(quantized_weights.CONFIG_KEY, None)
    return edited
