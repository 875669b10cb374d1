"""Moves a backend's weights and optimizer state between the device and the host's memory."""

from enum import Flag, auto

from torch import UntypedStorage

from nrl_trainer.backends.protocol import Backend
from nrl_trainer.weights.host_buffer import HostBuffer, storages_of
from nrl_trainer.weights.offloading import CpuOffloader


class StateGroup(Flag):
    """Selects among the fields of `BackendTensors`."""

    WEIGHTS = auto()
    MOMENTS = auto()
    SCRATCH = auto()
    FOR_A_PASS = WEIGHTS | SCRATCH
    ALL = WEIGHTS | MOMENTS | SCRATCH


class OffloadableModel:
    """A backend whose groups of tensors can each be offloaded. All ranks make each call together."""

    def __init__(self, backend: Backend, host_buffer: HostBuffer) -> None:
        self.backend = backend
        self._host_buffer = host_buffer
        self._state_offloader = CpuOffloader(host_buffer)
        self._scratch_offloader = CpuOffloader()  # Keeps no copy.

    def offload(self, groups: StateGroup) -> None:
        """Takes these tensors off the device, unless they are offloaded already."""
        self._scratch_offloader.offload(self._storages(groups & StateGroup.SCRATCH))
        self._state_offloader.offload(self._storages(groups & ~StateGroup.SCRATCH))

    def restore(self, groups: StateGroup) -> None:
        """Brings these tensors to the device, unless they are there already."""
        self._state_offloader.restore(self._storages(groups & ~StateGroup.SCRATCH))
        if StateGroup.SCRATCH in groups:
            was_dropped = self._scratch_offloader.restore(self._storages(StateGroup.SCRATCH))
            if was_dropped:
                self.backend.sync_model_params()

    def mark_changed(self) -> None:
        """Marks the host's copies as out of date. The weights and the moments must all be on the device."""
        self._host_buffer.invalidate(self._storages(StateGroup.WEIGHTS | StateGroup.MOMENTS))

    def _storages(self, groups: StateGroup) -> list[UntypedStorage]:
        if not groups:
            return []
        memory = self.backend.memory()
        by_group = {
            StateGroup.WEIGHTS: memory.weights,
            StateGroup.MOMENTS: memory.moments,
            StateGroup.SCRATCH: memory.scratch,
        }
        return storages_of(tensor for group, tensors in by_group.items() if group in groups for tensor in tensors)
