"""Finds the family of a model among the modules of `families`."""

import importlib
import pkgutil
from collections.abc import Callable
from functools import cache
from typing import Any

from nrl_trainer.models.megatron import families
from nrl_trainer.models.megatron.description import Experts, ModelDescription, UnsupportedModel


def model_types() -> list[str]:
    """The values of a config's `model_type` that have a family."""
    return sorted(_describers())


def describe(config: Any) -> ModelDescription:
    """Describes the model of a transformers config. Raises `UnsupportedModel` unless Megatron computes it exactly."""
    if config.model_type not in _describers():
        raise UnsupportedModel(f"it trains {', '.join(model_types())}, and this model is {config.model_type}")
    description = _describers()[config.model_type](config)
    if description.config.hidden_act != "silu":
        raise UnsupportedModel(f"this model's activation is {description.config.hidden_act}, not silu")
    if description.experts:
        _require_known_routing(description.experts)
    return description


def unsupported_reason(config: Any) -> str | None:
    """Why Megatron would not compute the model that this transformers config describes, or None if it would."""
    try:
        describe(config)
    except UnsupportedModel as reason:
        return str(reason)
    return None


@cache
def _describers() -> dict[str, Callable[[Any], ModelDescription]]:
    names = [module.name for module in pkgutil.iter_modules(families.__path__)]
    modules = [importlib.import_module(f"{families.__name__}.{name}") for name in names]
    return {model_type: module.describe for module in modules for model_type in module.MODEL_TYPES}


def _require_known_routing(experts: Experts) -> None:
    """Raises `UnsupportedModel` where Megatron's router would choose or weigh experts otherwise than transformers'."""
    if experts.normalized and experts.per_token == 1:
        raise UnsupportedModel("this model normalizes the weight of a token's only expert")
    routing = experts.sigmoid_routing
    if not routing:
        return
    if not experts.normalized and experts.per_token > 1:
        raise UnsupportedModel("this model's config turns norm_topk_prob off")
    # transformers ranks a group by its two best experts, and Megatron by as many as this quotient.
    if routing.groups_per_token and experts.per_token // routing.groups_per_token != 2:
        raise UnsupportedModel("this model's num_experts_per_tok is not twice its topk_group")
