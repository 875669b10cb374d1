"""Which parts of a model's state are on the device, and which wait in the host's memory."""

from enum import Flag, auto

from torch import UntypedStorage

from nrl_trainer.backends.protocol import Backend
from nrl_trainer.weights.host_buffer import HostBuffer, storages_of
from nrl_trainer.weights.offloading import CpuOffloader


class StateGroup(Flag):
    """The kinds of tensors in a backend's `Memory`."""

    WEIGHTS = auto()
    MOMENTS = auto()
    SCRATCH = auto()
    FOR_A_PASS = WEIGHTS | SCRATCH
    ALL = WEIGHTS | MOMENTS | SCRATCH


class OffloadableModel:
    """All ranks make each call together."""

    def __init__(self, backend: Backend, buffer: HostBuffer) -> None:
        self.backend = backend
        self._buffer = buffer
        self._kept = CpuOffloader(buffer)
        self._dropped = CpuOffloader()

    def offload(self, state: StateGroup) -> None:
        self._dropped.offload(self._storages(state & StateGroup.SCRATCH))
        self._kept.offload(self._storages(state & ~StateGroup.SCRATCH))

    def restore(self, state: StateGroup) -> None:
        self._kept.restore(self._storages(state & ~StateGroup.SCRATCH))
        if StateGroup.SCRATCH in state and self._dropped.restore(self._storages(StateGroup.SCRATCH)):
            self.backend.sync_model_params()

    def note_change(self) -> None:
        """Call after writing to the weights or the moments, which must all be on the device."""
        self._buffer.invalidate(self._storages(StateGroup.WEIGHTS | StateGroup.MOMENTS))

    def _storages(self, state: StateGroup) -> list[UntypedStorage]:
        if not state:
            return []
        memory = self.backend.memory()
        kinds = {
            StateGroup.WEIGHTS: memory.weights,
            StateGroup.MOMENTS: memory.moments,
            StateGroup.SCRATCH: memory.scratch,
        }
        return storages_of(tensor for kind, tensors in kinds.items() if kind in state for tensor in tensors)
