"""Our transfer backend for vLLM's weight update API. It runs in each of an engine's workers.

vLLM's own backends need CUDA. This one is the same on a CPU, and loads in place, with no second copy of a layer.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.distributed.weight_transfer import WeightTransferEngine, WeightTransferEngineFactory

from nrl_api.spec.training import Lora
from nrl_trainer.engines.vllm.lora import WorkerAdapter, keep_the_usual_kernels_for_experts
from nrl_trainer.hub.weight_files import Shape
from nrl_trainer.weights.broadcast import Rendezvous
from nrl_trainer.weights.receiver import BucketSource, WeightReceiver

BACKEND = "nrl"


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
        self._receiver = WeightReceiver(self.device, self._load_weights)

    def init_transfer_engine(self, init_info: _InitInfo) -> None:
        self._receiver.connect(init_info.rendezvous, init_info.first_member + self.parallel_config.rank)

    def start_weight_update(self) -> None:
        """There is nothing to prepare."""

    def receive_weights(self, source: BucketSource) -> None:
        self._receiver.receive(source)

    def finish_weight_update(self) -> None:
        expected = self.adapter.names if self.adapter else dict(self.model.named_parameters())
        self._receiver.finish(expected)

    def shutdown(self) -> None:
        """The broadcast ends with the process."""

    def _load_weights(self, weights: dict[str, Tensor]) -> Iterable[str]:
        """Copies a bucket into vLLM's model, whose own loader takes this worker's shard of each weight."""
        if self.adapter:
            return self.adapter.receive(weights)
        loaded: Iterable[str] = self.model.load_weights(weights.items())
        return loaded


class WorkerExtension:
    """Methods that vLLM adds to each worker, and that `VllmEngine` calls by name through `collective_rpc`.

    Naming it to vLLM also has each worker import this module, and so register the transfer backend.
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

    def forget_weight_update(self) -> None:
        """Gives up an unfinished update. vLLM has no way to, and would refuse to start the next."""
        self._weight_update_active = False


WeightTransferEngineFactory.register_engine(BACKEND, _WeightTransfer)
keep_the_usual_kernels_for_experts()
