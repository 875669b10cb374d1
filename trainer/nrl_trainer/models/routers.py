"""The routers of a transformers mixture of experts: where they are, and how to see or replace their choice."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nrl_trainer.models import architecture
from nrl_trainer.models.dimensions import experts_per_token, num_experts
from nrl_trainer.models.hf_mapping import stored_weights

# Takes a layer's index and the experts that its router chose, as [token, choice]. Returns the experts to use.
ChooseExperts = Callable[[int, Tensor], Tensor]
_ROUTER_NAMES = ("gate", "router")
_FROM_THE_LAYER = r"\w+\.\d+\..*"


def find(model: Any) -> dict[str, nn.Module]:
    """Returns the language model's routers, by name. Each lies beside its experts."""
    decoder_modules = set(architecture.decoder(model).modules())
    return {
        f"{parent_name}.{name}": child
        for parent_name, parent in model.named_modules()
        if parent in decoder_modules and hasattr(parent, "experts")
        for name, child in parent.named_children()
        if name in _ROUTER_NAMES
    }


def weight_name_parts(model: Any) -> tuple[str, ...]:
    """Returns what the names of the routers' weights contain, such as `.layers.0.mlp.gate.`.

    What comes before that differs between a family's files, and in an adapter's.
    """
    modules = tuple(f"{name}." for name in find(model))
    in_files = [weight.name for weight in stored_weights(model) if weight.source.startswith(modules)]
    return tuple(f".{re.findall(_FROM_THE_LAYER, name)[0]}" for name in (*in_files, *modules))


def intercept(model: Any, choose: ChooseExperts) -> None:
    """Has each router pass its choice through `choose`. It still computes the weights of the experts itself."""
    config = model.config.get_text_config()
    for name, router in find(model).items():
        layer = int(re.findall(r"\.(\d+)\.", name)[0])
        interception = _TopKInterception(partial(choose, layer), num_experts(config), experts_per_token(config))
        router.forward = partial(_run_intercepted, interception, router.forward)


class _TopKInterception(TorchFunctionMode):
    """Replaces the result of the `topk` that chooses experts.

    Families score, group and normalize in their own ways, but all choose by one `topk` over [token, expert].
    """

    def __init__(self, choose: Callable[[Tensor], Tensor], num_experts: int, top_k: int) -> None:
        super().__init__()
        self._choose = choose
        self._num_experts = num_experts
        self._top_k = top_k

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, Tensor.topk):
            return result
        scores = args[0]
        if scores.shape[1:] != (self._num_experts,) or result.indices.shape[1] != self._top_k:
            return result  # It chooses groups of experts.
        experts = self._choose(result.indices)
        return result if experts is result.indices else type(result)((scores.gather(1, experts), experts))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_intercepted(interception: _TopKInterception, forward: Callable[..., Any], *arguments: Any) -> Any:
    with interception:
        return forward(*arguments)
