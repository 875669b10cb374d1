"""The one way to read a run's model config, so that the preflight, the trainer, the engines and the export agree."""

from dataclasses import dataclass, field
from typing import Any

from nrl_api.schema.base import Json
from nrl_api.spec.training import Model
from nrl_trainer.models import config_overrides


@dataclass(frozen=True)
class LoadOptions:
    """How a run wants a model's files to be read."""

    overrides: Json = field(default_factory=dict)

    @classmethod
    def of(cls, model: Model) -> "LoadOptions":
        return cls(model.config_overrides or {})


def read(path: str, options: LoadOptions) -> Any:
    """Returns the transformers config of the model in the folder `path`, as the run uses it."""
    stored = _stored_config(path)
    if not options.overrides:
        return stored
    return config_overrides.build(stored, _edited_document(path, stored, options), options.overrides)


def edited_document(path: str, options: LoadOptions) -> Json | None:
    """Returns the config.json for a library that reads the file itself, or None if the stored one will do."""
    if not options.overrides:
        return None
    return _edited_document(path, _stored_config(path), options)


def _stored_config(path: str) -> Any:
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(path, trust_remote_code=False)


def _edited_document(path: str, stored: Any, options: LoadOptions) -> Json:
    document, _ = stored.get_config_dict(path)
    return config_overrides.edit(document, stored, options.overrides)
