"""Which layers `spec.model.lora` adapts, and PEFT's adapters for them. A meta model will do for all of it."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from nrl_api.errors import UserError, one_line, suggestion
from nrl_api.spec.training import Lora

if TYPE_CHECKING:
    from nrl_trainer.models.hf_mapping import StoredWeight

ADAPTER_NAME = "default"
_FIELD = "spec.model.lora.targets"


def adaptable_layers(model: Any) -> dict[str, Any]:
    """The language model's linear layers, by name. A subclass, such as a router, computes something else."""
    from torch import nn
    from transformers.pytorch_utils import Conv1D

    inner = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    return {
        name: module
        for name, module in model.named_modules()
        if module in inner and type(module) in (nn.Linear, Conv1D)
    }


def target_names(lora: Lora, names: Collection[str]) -> list[str]:
    """The layers among `names` that get an adapter."""
    return [name for name in names if not lora.targets or any(_matches(name, target) for target in lora.targets)]


def require_targets(lora: Lora, model: Any) -> None:
    """Raises `UserError` for each target that matches no layer that can be adapted."""
    names = adaptable_layers(model)
    # The experts' matrices are parameters, and no layers.
    all_names = [name for name, _ in (*model.named_modules(), *model.named_parameters())]
    endings = [name.rpartition(".")[2] for name in names]
    problems = []
    for target in lora.targets or ():
        if any(_matches(name, target) for name in names):
            continue
        if any(_matches(name, target) for name in all_names):
            reason = f"{target} is not a linear layer within the language model's blocks"
            problems.append(f"{_FIELD}: {reason}; choose from {', '.join(dict.fromkeys(endings))}")
        else:
            problems.append(f"{_FIELD}: the model has no layer {target}; {suggestion(target, endings)}")
    if problems:
        raise UserError(*map(one_line, problems))


def peft_config(lora: Lora, model: Any, base: str | None = None, revision: str | None = None) -> Any:
    """PEFT's config, which names each layer in full. A short name would also match experts and the vision tower."""
    from peft import LoraConfig
    from torch import nn

    layers = adaptable_layers(model)
    names = target_names(lora, layers)
    return LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=base,
        revision=revision,
        r=lora.rank,
        lora_alpha=int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        lora_dropout=lora.dropout or 0.0,
        target_modules=names,
        fan_in_fan_out=not isinstance(layers[names[0]], nn.Linear),
    )


def inject(lora: Lora, model: Any) -> list["StoredWeight"]:
    """Adds adapters to `model`, and freezes its own weights. Returns the adapters', under PEFT's names for them."""
    import torch
    from peft import inject_adapter_in_model

    from nrl_trainer.models.hf_mapping import StoredWeight

    names = target_names(lora, adaptable_layers(model))
    inject_adapter_in_model(peft_config(lora, model), model, ADAPTER_NAME).eval()
    weights = []
    for name in names:
        for factor in "AB":
            source = f"{name}.lora_{factor}.{ADAPTER_NAME}.weight"
            view = torch.empty(model.get_parameter(source).shape, device="meta")
            weights.append(StoredWeight(stored_name(name, factor), source, view))
    return weights


def stored_name(layer_name: str, factor: str) -> str:
    """The name in PEFT's file of a layer's factor `A` or `B`."""
    return f"base_model.model.{layer_name}.lora_{factor}.weight"


def _matches(name: str, target: str) -> bool:
    return f".{name}".endswith(f".{target}")
