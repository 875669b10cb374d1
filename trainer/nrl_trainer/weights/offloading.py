"""Frees a device for another model or process, and takes it back."""

from collections.abc import Iterable

import torch
from torch import UntypedStorage

from nrl_trainer.weights.host_buffer import HostBuffer


class CpuOffloader:
    """Empties the storage under tensors, so that every view of it, in whichever library, is valid again afterwards."""

    def __init__(self, buffer: HostBuffer | None = None) -> None:
        """Without a `buffer`, the contents are dropped instead of moved to the host."""
        self._buffer = buffer
        self._sizes: dict[UntypedStorage, int] = {}  # Of those that are offloaded.

    def offload(self, storages: Iterable[UntypedStorage]) -> None:
        present = [storage for storage in storages if storage not in self._sizes]
        if self._buffer:
            self._buffer.store(present)
        for storage in present:
            self._sizes[storage] = storage.nbytes()
            storage.resize_(0)
        if present:
            torch.cuda.empty_cache()

    def restore(self, storages: Iterable[UntypedStorage]) -> bool:
        """Returns whether any was offloaded."""
        absent = [storage for storage in storages if storage in self._sizes]
        for storage in absent:
            storage.resize_(self._sizes.pop(storage))
        if self._buffer:
            self._buffer.load(absent)
        return bool(absent)
