"""Where the weights of a model's files lie within the parameters of its transformers module.

The two differ in names, and for experts in shape too: a file has a matrix for each, where the module stacks them all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nrl_api.errors import UserError


@dataclass(frozen=True)
class StoredWeight:
    """A tensor of the model's files, and where it lies within a parameter or buffer of the module."""

    name: str  # Its name in the files.
    source: str  # The name of the parameter or buffer.
    view: Tensor  # The weight, as a view of a meta tensor that stands in for the source.


def tensors_of(model: Any) -> dict[str, Tensor]:
    """The parameters and buffers that the model's files hold. Tied weights come once."""
    saved_names = model.state_dict().keys()
    return dict(model.named_parameters()) | {
        name: buffer for name, buffer in model.named_buffers() if name in saved_names
    }


def stored_weights(model: Any) -> list[StoredWeight]:
    """The weights that the model's files have.

    It has transformers convert meta tensors as it would for saving, and sees which views of them come out.
    """
    from transformers.core_model_loading import revert_weight_conversion

    stand_ins = {name: torch.empty(tensor.shape, device="meta") for name, tensor in tensors_of(model).items()}
    sources = {id(tensor): name for name, tensor in stand_ins.items()}
    with _WithoutCopies():
        converted = revert_weight_conversion(model, stand_ins)
    weights = []
    for name, view in converted.items():
        base = view if view._base is None else view._base
        source = sources.get(id(base))
        if source is None:
            raise UserError(f"spec.model.name: {model.config.model_type} cannot be trained: its files rearrange {name}")
        # A square one stays, since transformers tells the two layouts apart by their shapes.
        if has_two_layouts(model, name) and view.shape != view.mT.shape:
            view = view.mT
        weights.append(StoredWeight(name, source, view))
    return weights


def has_two_layouts(model: Any, name: str) -> bool:
    """Whether the weight is transposed in the released files, which vLLM expects, but not as transformers saves it."""
    return model.config.model_type == "qwen3_vl_moe" and name.endswith(("experts.gate_up_proj", "experts.down_proj"))


class _WithoutCopies(TorchFunctionMode):
    """Turns `Tensor.contiguous` into the identity, so that a conversion's results stay views."""

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return args[0] if function is Tensor.contiguous else function(*args, **(kwargs or {}))
