"""Frees a device for another model or process, and takes it back."""

from collections.abc import Iterable

import torch
from torch import UntypedStorage

from nrl_trainer.weights.host_buffer import HostBuffer


class CpuOffloader:
    """Takes tensors off their device and brings them back.

    It resizes the storage under them, so that every view of it, in whichever library, is valid again afterwards.
    """

    def __init__(self, buffer: HostBuffer | None = None) -> None:
        """Without a `buffer`, the contents are dropped instead of moved to the host."""
        self._buffer = buffer
        self._sizes: dict[UntypedStorage, int] = {}  # The bytes of each storage that is offloaded.

    def offload(self, storages: Iterable[UntypedStorage]) -> None:
        on_device = [storage for storage in storages if storage not in self._sizes]
        if self._buffer:
            self._buffer.store(on_device)
        for storage in on_device:
            self._sizes[storage] = storage.nbytes()
            storage.resize_(0)
        if on_device:
            torch.cuda.empty_cache()

    def restore(self, storages: Iterable[UntypedStorage]) -> bool:
        """Brings the storages back, and returns whether any of them was offloaded."""
        offloaded = [storage for storage in storages if storage in self._sizes]
        for storage in offloaded:
            storage.resize_(self._sizes.pop(storage))
        if self._buffer:
            self._buffer.load(offloaded)
        return bool(offloaded)
