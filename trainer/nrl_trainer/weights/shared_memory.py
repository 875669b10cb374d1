"""A buffer that another process of the same pod can read in place: CUDA IPC on a GPU, and a memory file on a CPU."""

import ctypes
import inspect
import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from nrl_trainer import devices

_CLOSE_ON_EXEC = 1


@dataclass(frozen=True)
class GpuHandle:
    """What another process needs to map a GPU buffer by CUDA IPC."""

    arguments: dict[str, Any]

    def open(self, device: torch.device) -> Tensor:
        """Maps the buffer on `device`. Each process numbers the GPUs that it sees in its own way."""
        tensor: Tensor = rebuild_cuda_tensor(**self.arguments | {"storage_device": device.index})
        return tensor


@dataclass(frozen=True)
class CpuHandle:
    """What another process needs to map a memory file."""

    path: str
    size: int

    def open(self, device: torch.device) -> Tensor:
        return torch.from_file(self.path, shared=True, size=self.size, dtype=torch.uint8, device=device)


def _memory_file() -> int:
    """Returns the descriptor of a new file in memory. Unlike one in /dev/shm, it ends with its processes."""
    # conda-forge's Python lacks `os.memfd_create`.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"nrl-weights", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "cannot make a file in memory for the weight sync")
    return descriptor


class SharedBuffer:
    """A buffer of bytes, in `tensor`, that other processes open through handles."""

    def __init__(self, size: int, device: torch.device) -> None:
        if device.type == "cuda":
            # To share an expandable segment takes `pidfd_getfd`, which a restricted pod may not call.
            devices.use_expandable_segments(False)
            self.tensor = torch.empty(size, dtype=torch.uint8, device=device)
            devices.use_expandable_segments()
        else:
            self._file = os.fdopen(_memory_file(), "rb")
            self._handle = CpuHandle(f"/proc/{os.getpid()}/fd/{self._file.fileno()}", size)
            self.tensor = self._handle.open(device)

    def handle(self) -> GpuHandle | CpuHandle:
        """Returns a handle that one reader may open, once."""
        if not self.tensor.is_cuda:
            return self._handle
        torch.cuda.synchronize()
        names = inspect.signature(rebuild_cuda_tensor).parameters
        _, arguments = reduce_tensor(self.tensor)
        return GpuHandle(dict(zip(names, arguments, strict=True)))
