"""Our transfer backend for vLLM's weight update API. It runs in each of an engine's workers.

vLLM's own backends need CUDA. This one is the same on a CPU, and loads in place, with no second copy of a layer
unless that is in FP8.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.distributed.weight_transfer import WeightTransferEngine, WeightTransferEngineFactory
from vllm.model_executor.layers.attention import is_deferred_attention_layer

from nrl_api.errors import UserError
from nrl_api.spec.training import Lora
from nrl_trainer.engines.vllm import loaders
from nrl_trainer.engines.vllm.fp8 import Fp8Layers
from nrl_trainer.engines.vllm.lora import WorkerAdapter, keep_the_usual_kernels_for_experts
from nrl_trainer.engines.vllm.released_layout import as_released
from nrl_trainer.hub.weight_files import Shape
from nrl_trainer.weights.broadcast import Rendezvous
from nrl_trainer.weights.receiver import BucketSource, WeightReceiver

BACKEND = "nrl"
# MLA makes these parameters of its `kv_b_proj`.
_DERIVED_PARAMETERS = (".W_UV", ".W_UK_T")


@dataclass(frozen=True)
class _InitInfo:
    """What a worker needs to join the broadcast group."""

    rendezvous: Rendezvous
    first_member: int


class _WeightTransfer(WeightTransferEngine):  # type: ignore[misc]
    """Passes vLLM's calls for a weight update on to a `WeightReceiver`."""

    init_info_cls = _InitInfo
    update_info_cls = BucketSource

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.adapter: WorkerAdapter | None = None  # If there is one, updates are for it alone.
        self._fp8_layers = Fp8Layers(self.model)
        self.receiver = WeightReceiver(self.model, self.device, self._load_weights)

    def init_transfer_engine(self, init_info: _InitInfo) -> None:
        self.receiver.connect(init_info.rendezvous, init_info.first_member + self.parallel_config.rank)

    def start_weight_update(self) -> None:
        if hasattr(self.model, "process_weights_after_loading") and not self.adapter:
            raise UserError(
                f"spec.rollout.engine: vLLM rearranges the weights of {type(self.model).__name__} once they are "
                "loaded, so they cannot be updated; use transformers"
            )
        self._fp8_layers.start_update()

    def receive_weights(self, source: BucketSource) -> None:
        self.receiver.receive(source)

    def finish_weight_update(self) -> None:
        if self.adapter:
            self.receiver.finish(self.adapter.names)
            return
        self._fp8_layers.finish_update(self.model_config)
        names = (name for name, _ in self.model.named_parameters() if not name.endswith(_DERIVED_PARAMETERS))
        self.receiver.finish(name for name in names if not self._fp8_layers.owns(name))
        # Attention layers keep tensors that they compute from their weights: MLA's matrices, or sinks in float32.
        with torch.no_grad():
            for layer in filter(is_deferred_attention_layer, self.model.modules()):
                layer.process_weights_after_loading(self.model_config.dtype)

    def shutdown(self) -> None:
        """The broadcast ends with the process."""

    def _load_weights(self, weights: dict[str, Tensor]) -> Iterable[str]:
        """Copies a bucket into vLLM's model, whose own loader takes this worker's shard of each weight."""
        if self.adapter:
            return self.adapter.receive(weights)
        # In FP8, vLLM keeps a layer's weights until all have come, and the next bucket overwrites these.
        # GPT-OSS's loader zeroes a bias where it lies, and other workers may map the same bucket.
        weights = {
            name: weight.clone() if self._fp8_layers or name.endswith("bias") else weight
            for name, weight in weights.items()
        }
        loaded: Iterable[str] = self.model.load_weights(as_released(self.model_config.hf_config, weights.items()))
        return loaded


class WorkerExtension:
    """Methods that vLLM adds to each worker, and that `VllmEngine` calls by name through `collective_rpc`.

    Naming it to vLLM also has each worker import this module, and so register the transfer backend and the loaders.
    """

    weight_transfer_engine: _WeightTransfer

    def create_adapter(self, lora: Lora, shapes: dict[str, Shape]) -> None:
        """Gives the model an adapter of zeros, to which all later updates go."""
        transfer = self.weight_transfer_engine
        transfer.adapter = WorkerAdapter(transfer.model, lora, shapes)

    def activate_adapter(self) -> None:
        """Puts the received adapter to use. It comes after the update, at whose end vLLM removes all adapters."""
        adapter = self.weight_transfer_engine.adapter
        assert adapter, "create_adapter comes first"
        adapter.activate()

    def checksum_weights(self) -> int:
        return self.weight_transfer_engine.receiver.checksum()

    def forget_weight_update(self) -> None:
        """Gives up an unfinished update. vLLM has no way to, and would refuse to start the next."""
        self._weight_update_active = False


WeightTransferEngineFactory.register_engine(BACKEND, _WeightTransfer)
loaders.register()
keep_the_usual_kernels_for_experts()
