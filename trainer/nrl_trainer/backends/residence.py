"""Which parts of a model's state are on the device, and which wait in the host's memory."""

from enum import Flag, auto

from torch import UntypedStorage

from nrl_trainer.backends.host_buffer import HostBuffer, storages_of
from nrl_trainer.backends.offloading import Offloader
from nrl_trainer.backends.protocol import Backend


class State(Flag):
    """The kinds of tensors in a backend's `Memory`."""

    WEIGHTS = auto()
    MOMENTS = auto()
    SCRATCH = auto()
    FOR_A_PASS = WEIGHTS | SCRATCH
    ALL = WEIGHTS | MOMENTS | SCRATCH


class Residence:
    """All ranks make each call together."""

    def __init__(self, backend: Backend, buffer: HostBuffer) -> None:
        self.backend = backend
        self._buffer = buffer
        self._kept = Offloader(buffer)
        self._dropped = Offloader()

    def offload(self, state: State) -> None:
        self._dropped.offload(self._storages(state & State.SCRATCH))
        self._kept.offload(self._storages(state & ~State.SCRATCH))

    def restore(self, state: State) -> None:
        self._kept.restore(self._storages(state & ~State.SCRATCH))
        if State.SCRATCH in state and self._dropped.restore(self._storages(State.SCRATCH)):
            self.backend.adopt_weights()

    def note_change(self) -> None:
        """Call after writing to the weights or the moments, which must all be on the device."""
        self._buffer.invalidate(self._storages(State.WEIGHTS | State.MOMENTS))

    def _storages(self, state: State) -> list[UntypedStorage]:
        if not state:
            return []
        memory = self.backend.memory()
        kinds = {State.WEIGHTS: memory.weights, State.MOMENTS: memory.state, State.SCRATCH: memory.scratch}
        return storages_of(tensor for kind, tensors in kinds.items() if kind in state for tensor in tensors)
