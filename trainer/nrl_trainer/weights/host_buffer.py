"""The host's copy of a rank's large tensors, which offloading and the checkpoint's writer share."""

import mmap
import weakref
from collections.abc import Iterable
from concurrent.futures import Future, wait
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, UntypedStorage

_ALIGNMENT = 4096


class HostBuffer:
    """Keeps copies of device storages in the host's memory.

    - A storage gets its region when it is first copied, and keeps it: to fault in and pin memory takes many times as
      long as to fill it.
    - A copy stays current until `invalidate`, so nothing is copied twice.
    - While the checkpoint's writer reads from its thread, no copy is overwritten.
    """

    def __init__(self) -> None:
        self._regions: dict[UntypedStorage, Tensor] = {}
        self._current: set[UntypedStorage] = set()
        self._reader: Future[Any] | None = None

    @property
    def nbytes(self) -> int:
        return sum(region.nbytes for region in self._regions.values())

    def store(self, storages: Iterable[UntypedStorage]) -> None:
        """Copies the storages that have changed to the host, and waits once for all of them."""
        changed = [storage for storage in dict.fromkeys(storages) if storage not in self._current]
        if not changed:
            return
        self.wait_for_reader()
        if unseen := [storage for storage in changed if storage not in self._regions]:
            regions = allocate_on_host([storage.nbytes() for storage in unseen], pinned=unseen[0].device.type == "cuda")
            self._regions.update(zip(unseen, regions, strict=True))
        for storage in changed:
            self._regions[storage].copy_(_bytes_of(storage), non_blocking=True)
        if changed[0].device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        self._current.update(changed)

    def load(self, storages: Iterable[UntypedStorage]) -> None:
        """Copies back what `store` took. The host does not wait, since the GPU does its work in order."""
        for storage in storages:
            _bytes_of(storage).copy_(self._regions[storage], non_blocking=True)

    def invalidate(self, storages: Iterable[UntypedStorage]) -> None:
        """Marks the copies of these storages as out of date. Call it when their contents change."""
        self._current.difference_update(storages)

    def copy_of(self, tensor: Tensor) -> Tensor:
        """Returns the view of the buffer that corresponds to a view of a stored storage."""
        region = self._regions[tensor.untyped_storage()].view(tensor.dtype)
        return region.as_strided(tensor.shape, tensor.stride(), region.storage_offset() + tensor.storage_offset())

    def hold_for(self, reader: Future[Any]) -> None:
        """Keeps every copy as it is until `reader`, another thread's work, has ended."""
        self._reader = reader

    def wait_for_reader(self) -> None:
        if self._reader:
            wait([self._reader])


def allocate_on_host(sizes: list[int], *, pinned: bool) -> list[Tensor]:
    """Returns a tensor of bytes for each size, all within one block of the host's memory.

    PyTorch's own pinned allocator would round the block up to a power of two, and never give it back.
    """
    aligned_sizes = [size + -size % _ALIGNMENT for size in sizes]
    memory = mmap.mmap(-1, max(sum(aligned_sizes), _ALIGNMENT), flags=mmap.MAP_PRIVATE)
    view = memoryview(memory)  # It lives as long as any tensor of the block does.
    block = torch.frombuffer(view, dtype=torch.uint8)
    if pinned:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(block.data_ptr(), block.nbytes, 0))
        weakref.finalize(view, _unpin, block.data_ptr(), memory).atexit = False
    starts = accumulate(aligned_sizes, initial=0)
    return [block[start : start + size] for start, size in zip(starts, sizes, strict=False)]


def _unpin(address: int, _memory: mmap.mmap) -> None:
    """The reference to the memory keeps it mapped until this has returned."""
    torch.cuda.synchronize()  # A copy from it may still be under way.
    torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(address))


def storages_of(tensors: Iterable[Tensor]) -> list[UntypedStorage]:
    """The storages under the tensors, each of them once."""
    return list(dict.fromkeys(tensor.untyped_storage() for tensor in tensors))


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
