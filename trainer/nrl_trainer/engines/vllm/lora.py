"""The policy's adapter in one of vLLM's workers.

vLLM's own API loads an adapter only from a folder. This one comes through the weight sync, and goes straight to the
model's LoRA manager. It always has the same id, so completions in flight go on with each new version.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.lora.lora_model import LoRAModel
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method

from nrl_api.spec.training import Lora
from nrl_trainer.hub.weight_files import Shape

# vLLM reads the path only if the adapter is not loaded. An absolute one is never looked up on the hub.
REQUEST = LoRARequest("policy", 1, "/the-adapter-comes-with-the-weight-sync")


def keep_the_usual_kernels_for_experts() -> None:
    """Has vLLM choose the experts' kernels as if LoRA were off. Call it before the model is built.

    Our adapters never reach experts, but with LoRA enabled vLLM would choose a kernel that expects them to: on a CPU
    one that cannot run, and on Blackwell one that fails without an adapter.
    """
    select = unquantized_fused_moe_method.select_unquantized_moe_backend

    def select_without_lora(moe_config: Any) -> Any:
        moe_config.is_lora_enabled = False
        return select(moe_config)

    unquantized_fused_moe_method.select_unquantized_moe_backend = select_without_lora


class WorkerAdapter:
    """Collects an adapter's weights during an update, and then installs them in the worker's model."""

    def __init__(self, model: Any, lora: Lora, shapes: dict[str, Shape]) -> None:
        """`shapes` has the adapter's weights by their names in PEFT's files. They begin as zeros."""
        self.names = list(shapes)
        self._manager = model.lora_manager
        self._peft_helper = PEFTHelper(r=lora.rank, lora_alpha=lora.alpha, target_modules=[])
        mapper = getattr(model, "hf_to_vllm_mapper", None)
        self._weights_mapper = mapper.get_rename_mapper() if mapper else None
        dtype = self._manager.lora_config.lora_dtype
        self._received = {name: torch.zeros(shape, dtype=dtype, device="cpu") for name, shape in shapes.items()}
        self.activate()

    def receive(self, weights: dict[str, Tensor]) -> list[str]:
        """Copies the weights, since the sync reuses its buffer, and returns their names."""
        self._received |= {name: weight.to("cpu", copy=True) for name, weight in weights.items()}
        return list(weights)

    def activate(self) -> None:
        """Puts what was received in the place of the last adapter. vLLM takes this worker's shard of each weight."""
        adapter = LoRAModel.from_lora_tensors(
            REQUEST.lora_int_id, self._received, self._peft_helper, device="cpu", weights_mapper=self._weights_mapper
        )
        self._received = {}
        self._require_layers(set(adapter.loras))
        self._manager.remove_all_adapters()
        self._manager.add_adapter(adapter)
        self._manager.activate_adapter(adapter.id)

    def _require_layers(self, adapted: set[str]) -> None:
        """Raises for an adapted layer that vLLM has not wrapped, whose weights it would skip in silence."""
        wrapped = set(self._manager.modules).union(*self._manager.packed_modules.values())
        if ignored := sorted(adapted - wrapped):
            raise RuntimeError(
                f"vLLM would ignore the adapters of {len(ignored)} layers, such as {ignored[0]}; "
                "set spec.rollout.engineArgs.enable_lora: false, which sends it the merged weights"
            )
