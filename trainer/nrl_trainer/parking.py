"""Frees a device for another process, and takes it back."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

from nrl_trainer.backends.protocol import Memory


class Parking:
    """Empties the storage under tensors, so that every view of it, in whichever library, is valid again afterwards."""

    def __init__(self) -> None:
        self._parked: list[tuple[UntypedStorage, int, UntypedStorage | None]] = []

    def park(self, tensors: Iterable[Tensor], *, keep: bool = True, sparing: Iterable[Tensor] = ()) -> None:
        """Without `keep`, the contents are dropped instead of moved to the host."""
        spared = {tensor.untyped_storage().data_ptr() for tensor in sparing}
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if (size := storage.nbytes()) and storage.data_ptr() not in spared:
                self._parked.append((storage, size, UntypedStorage(size).copy_(storage) if keep else None))
                storage.resize_(0)
        torch.cuda.empty_cache()

    def offload(self, memory: Memory, *, weights: bool) -> None:
        """Without `weights`, a backend's pieces can still be read."""
        spared = [] if weights else memory.weights
        self.park(memory.scratch, keep=False)
        self.park([*memory.state, *memory.weights], sparing=spared)

    def restore(self) -> None:
        while self._parked:
            storage, size, contents = self._parked.pop()
            storage.resize_(size)
            if contents is not None:
                storage.copy_(contents)
