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
class _Invitation:
    meeting: Rendezvous
    first_member: int


class _Transfer(WeightTransferEngine):  # type: ignore[misc]
    init_info_cls = _Invitation
    update_info_cls = BucketSource

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.adapter: WorkerAdapter | None = None  # If there is one, updates are for it alone.
        self._receiver = WeightReceiver(self.device, self._load)

    def init_transfer_engine(self, invitation: _Invitation) -> None:
        self._receiver.connect(invitation.meeting, invitation.first_member + self.parallel_config.rank)

    def start_weight_update(self) -> None:
        """There is nothing to prepare."""

    def receive_weights(self, delivery: BucketSource) -> None:
        self._receiver.receive(delivery)

    def finish_weight_update(self) -> None:
        self._receiver.finish(self.adapter.names if self.adapter else dict(self.model.named_parameters()))

    def shutdown(self) -> None:
        """The broadcast ends with the process."""

    def _load(self, weights: dict[str, Tensor]) -> Iterable[str]:
        return self.adapter.receive(weights) if self.adapter else self.model.load_weights(weights.items())


class WorkerExtension:
    """Named to vLLM so that each worker imports this module. Its methods become the worker's."""

    weight_transfer_engine: _Transfer

    def create_adapter(self, lora: Lora, shapes: dict[str, Shape]) -> None:
        transfer = self.weight_transfer_engine
        transfer.adapter = WorkerAdapter(transfer.model, lora, shapes)

    def activate_adapter(self) -> None:
        """It is no part of the update, at whose end vLLM removes all adapters."""
        adapter = self.weight_transfer_engine.adapter
        assert adapter, "create_adapter comes first"
        adapter.activate()

    def forget_weight_update(self) -> None:
        """vLLM has no way to give up an update, and would refuse to start the next."""
        self._weight_update_active = False


WeightTransferEngineFactory.register_engine(BACKEND, _Transfer)
keep_the_usual_kernels_for_experts()
