"""Chooses and sets up the device of this process, which is one GPU or the CPU."""

import ctypes
import os
import platform
import sys
from datetime import timedelta
from typing import Literal

import torch

from nrl_trainer import debugging

Precision = Literal["bfloat16", "float32"]
DTYPES: dict[Precision, torch.dtype] = {"bfloat16": torch.bfloat16, "float32": torch.float32}
COLLECTIVE_TIMEOUT = timedelta(seconds=debugging.debug_timeout(30 * 60))
# M_TRIM_THRESHOLD: never; M_TOP_PAD: so large that a thread's heaps stay too; M_MMAP_MAX: none.
_MALLOPT_SETTINGS = {-1: -1, -2: 2**26, -4: 0}
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def device(gpu: bool) -> torch.device:
    """The device to compute on. A rank, or an engine of one worker, sees one GPU at most."""
    return torch.device("cuda", 0) if gpu else torch.device("cpu")


def prepare_for_training(gpu: bool) -> None:
    """Sets up a rank's process, before it has computed anything."""
    if gpu:
        use_expandable_segments()
        torch.cuda.set_device(device(gpu))
        avoid_cudnn_attention()
    else:
        keep_freed_memory()
        hide_gpu_kernels()


def upload(tensor: torch.Tensor, to: torch.device) -> torch.Tensor:
    """Copies a host tensor to the device. From pinned memory, the host need not wait for the GPU's earlier work."""
    return tensor.pin_memory().to(to, non_blocking=True) if to.type == "cuda" else tensor


def use_expandable_segments(enabled: bool = True) -> None:
    """Sets the CUDA allocator's option, unless the user has turned it off.

    Micro-batches vary in size, which would fragment fixed segments.
    """
    settings = "".join(os.environ.get(name, "") for name in _ALLOCATOR_VARIABLES).replace(" ", "")
    if "expandable_segments:False" not in settings:
        torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{enabled}")


def avoid_cudnn_attention() -> None:
    """Keeps PyTorch from choosing cuDNN's attention. Transformer Engine makes a choice of its own.

    cuDNN builds and keeps a graph for each length, and our lengths keep changing.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def hide_gpu_kernels() -> None:
    """Makes flash-linear-attention unimportable, in a process that computes on a CPU but may have the CUDA image.

    transformers would call its kernels for any device. This must come before a model's module is imported.
    """
    sys.modules["fla"] = None  # type: ignore[assignment]


def best_precision(gpu: bool) -> Precision:
    """Returns bfloat16 if the hardware has it, and else float32, which is faster than emulated bfloat16."""
    if gpu:
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return "bfloat16" if native else "float32"


def keep_freed_memory() -> None:
    """Has glibc keep freed memory, in a process that computes on a CPU. The user's own setting stands.

    It would give large tensors back, and fault their pages in again in the next pass, which in a virtual machine can
    take as long as the arithmetic.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_MAX_" not in os.environ:
        for option, value in _MALLOPT_SETTINGS.items():
            ctypes.CDLL(None).mallopt(option, value)


def use_threads(count: int) -> None:
    """Sets the number of threads that compute.

    Ray gives an actor one thread unless it reserves cores, and a colocated rank and engine use the same ones.
    """
    os.environ["OMP_NUM_THREADS"] = str(count)
    torch.set_num_threads(count)
