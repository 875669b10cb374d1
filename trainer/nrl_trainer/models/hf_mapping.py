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
    name: str
    source: str  # The name of the parameter or buffer.
    view: Tensor  # Of a stand-in for it that holds no data.


def tensors_of(model: Any) -> dict[str, Tensor]:
    """What its files hold. Tied weights come once."""
    kept = model.state_dict().keys()
    return dict(model.named_parameters()) | {name: buffer for name, buffer in model.named_buffers() if name in kept}


def stored_weights(model: Any) -> list[StoredWeight]:
    """Has transformers convert stand-ins as it would for saving, and sees which views of them come out."""
    from transformers.core_model_loading import revert_weight_conversion

    stand_ins = {name: torch.empty(tensor.shape, device="meta") for name, tensor in tensors_of(model).items()}
    sources = {id(tensor): name for name, tensor in stand_ins.items()}
    with _WithoutCopies():
        converted = revert_weight_conversion(model, stand_ins)
    found = []
    for name, view in converted.items():
        if (source := sources.get(id(view if view._base is None else view._base))) is None:
            raise UserError(f"spec.model.name: {model.config.model_type} cannot be trained: its files rearrange {name}")
        found.append(StoredWeight(name, source, view))
    return found


class _WithoutCopies(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return args[0] if function is Tensor.contiguous else function(*args, **(kwargs or {}))
