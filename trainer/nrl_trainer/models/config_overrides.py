"""Applies `model.configOverrides` to a model's config.json, before transformers reads it.

Setting attributes on a finished config would leave behind what transformers derives from them, such as `layer_types`.
"""

import copy
from collections.abc import Collection
from typing import Any

from nrl_api.errors import UserError, nearest, one_line, suggestion
from nrl_api.schema.base import Json
from nrl_api.schema.cel import leaves

_FIELD = "spec.model.configOverrides"
_ROPE = "rope_parameters"
_OLD_ROPE_KEYS = {"rope_scaling": _ROPE, "rope_theta": f"{_ROPE}.rope_theta"}
_UNSCALED_ROPE_KEYS = ("rope_type", "rope_theta", "partial_rotary_factor")
_UNDECLARED_YARN_KEYS = ("mscale", "mscale_all_dim", "truncate")  # transformers' `RopeParameters` lacks them.


def edit(document: Json, stored: Any, overrides: Json) -> Json:
    """Returns a config.json with the overrides. `stored` is the config that transformers makes of `document`."""
    return _edit_section(document, stored, _nested(overrides), _FIELD)


def build(stored: Any, edited: Json, overrides: Json) -> Any:
    """Returns the config of an `edited` document. Raises `UserError` unless every override has its value there."""
    from huggingface_hub.errors import StrictDataclassError

    document = copy.deepcopy(edited) | {"model_type": stored.model_type}
    try:
        config = type(stored).from_dict(document, name_or_path=stored.name_or_path)
    except (StrictDataclassError, ValueError, TypeError, KeyError) as error:
        raise UserError(one_line(f"{_FIELD}: transformers refuses the config: {error}", 400)) from None
    values = config.to_dict()
    for path, requested in leaves(overrides).items():
        actual: Any = values
        for key in path.split("."):
            actual = actual.get(key) if isinstance(actual, dict) else None
        if actual != requested:
            problem = f"transformers sets it to {actual!r} because of other keys; override those too, or remove it"
            raise UserError(one_line(f"{_FIELD}.{path}: {problem}", 400))
    return config


def _nested(overrides: Json) -> Json:
    """Turns dotted keys into nested mappings."""
    nested: Json = {}
    for path, value in leaves(overrides).items():
        *sections, key = path.split(".")
        branch = nested
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[key] = value
    return nested


def _edit_section(document: Json, config: Any, overrides: Json, field: str) -> Json:
    """Edits the document of a config, or of one that is nested in another, such as `text_config`."""
    from transformers import PreTrainedConfig

    values = config.to_dict()
    edited = dict(document)
    for key, value in overrides.items():
        _require_config_key(config, key, field)
        if isinstance(section := vars(config).get(key), PreTrainedConfig):
            _require_mapping(value, f"{field}.{key}")
            # An older file has the section's keys at its top.
            edited[key] = _edit_section(document.get(key) or values[key], section, value, f"{field}.{key}")
        elif key == _ROPE:
            edited[key] = _edit_rope(values[key] or {}, value, f"{field}.{key}")
            for old_key in _OLD_ROPE_KEYS:  # transformers or vLLM would prefer them.
                edited.pop(old_key, None)
        else:
            edited[key] = _edit_value(values[key], value, f"{field}.{key}")
            for alias, name in config.attribute_map.items():
                if name == key and alias in edited:
                    edited[alias] = edited[key]
    return edited


def _edit_value(current: Any, value: Any, field: str) -> Any:
    """Returns the new value. Two mappings are merged."""
    if not (isinstance(current, dict) and isinstance(value, dict)):
        return value
    for key in value:
        _require_known(key, current, field)
    return current | {key: _edit_value(current[key], value[key], f"{field}.{key}") for key in value}


def _edit_rope(current: Json, overrides: Any, field: str) -> Json:
    """Merges RoPE's parameters, whose possible keys depend on its type."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

    _require_mapping(overrides, field)
    by_layer_type = {key: value for key, value in current.items() if isinstance(value, dict)}
    if by_layer_type:
        for key in overrides:
            _require_known(key, by_layer_type, field)
        return current | {key: _edit_rope(current[key], overrides[key], f"{field}.{key}") for key in overrides}

    current = {key: value for key, value in current.items() if key != "type"}  # The old name of `rope_type`.
    edited: Json = current | overrides
    rope_types = ["default", *ROPE_INIT_FUNCTIONS]
    if (rope_type := overrides.get("rope_type", "default")) not in rope_types:
        raise UserError(f"{field}.rope_type: transformers has no such RoPE; {suggestion(str(rope_type), rope_types)}")
    for key in overrides:
        _require_known(key, {*current, *RopeParameters.__annotations__, *_UNDECLARED_YARN_KEYS}, field)
        is_scaling_key = key not in (*current, *_UNSCALED_ROPE_KEYS)
        if is_scaling_key and edited.get("rope_type", "default") == "default":
            raise UserError(f"{field}.{key}: has no effect on the default RoPE; set rope_type too, such as yarn")
    return edited


def _require_config_key(config: Any, key: str, field: str) -> None:
    keys = [name for name in config.to_dict() if not name.startswith("_")]
    text_config = config.get_text_config()
    if key in _OLD_ROPE_KEYS and _ROPE in keys:
        raise UserError(f"{field}.{key}: transformers has renamed it; use {_OLD_ROPE_KEYS[key]}")
    if key not in keys and key in config.attribute_map:
        raise UserError(f"{field}.{key}: this model has another name for it; use {config.attribute_map[key]}")
    if key not in keys and "text_config" in keys and hasattr(text_config, key):
        raise UserError(f"{field}.{key}: it belongs to the language model; use text_config.{key}")
    _require_known(key, keys, field)


def _require_known(key: str, keys: Collection[str], field: str) -> None:
    if key not in keys:
        similar = nearest(key, sorted(keys))
        hint = f"did you mean {similar}?" if similar else one_line(f"it has {', '.join(sorted(keys))}", 300)
        raise UserError(f"{field}.{key}: the model's config has no such key; {hint}")


def _require_mapping(value: Any, field: str) -> None:
    if not isinstance(value, dict):
        raise UserError(f"{field}: must be a mapping of the keys to change")
