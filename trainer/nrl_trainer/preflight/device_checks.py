"""Small computations with known results. As a program, it tries one device and meets those that try the others."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from nrl_trainer.preflight.worker import BEGINS, COLLECTIVE, CPU_KERNEL, CUDA_KERNEL, CUDNN

_INTERFACE = "GLOO_SOCKET_IFNAME"


def kernel(device: torch.device) -> None:
    ones = torch.ones(16, 16, device=device)
    _require(ones @ ones, 16)


def cudnn(device: torch.device) -> None:
    if not torch.backends.cudnn.version():
        raise RuntimeError("torch was built without cuDNN")
    ones = torch.ones(1, 8, 4, 4, device=device)
    _require(torch.nn.functional.conv2d(ones, ones), 128)


def collective(device: torch.device) -> None:
    """All of the default group call it together."""
    number = torch.tensor([dist.get_rank() + 1], device=device)
    size = dist.get_world_size()
    dist.all_reduce(number)
    _require(number, size * (size + 1) // 2)


def run(gpu: bool, index: int, count: int, meeting: Path, begin: Callable[[str], None]) -> None:
    """For one of `count` devices of this pod. `begin` is told of each trial."""
    device = torch.device("cuda", index) if gpu else torch.device("cpu")
    begin(CUDA_KERNEL if gpu else CPU_KERNEL)
    if gpu:
        torch.cuda.set_device(device)
    kernel(device)
    if gpu:
        begin(CUDNN)
        cudnn(device)
    begin(COLLECTIVE)
    before = os.environ.get(_INTERFACE)
    os.environ[_INTERFACE] = "lo0" if sys.platform == "darwin" else "lo"
    try:
        dist.init_process_group("nccl" if gpu else "gloo", meeting.as_uri(), rank=index, world_size=count)
    finally:
        del os.environ[_INTERFACE]
        os.environ.update({_INTERFACE: before} if before else {})
    try:
        collective(device)
    finally:
        dist.destroy_process_group()


def _require(result: Tensor, expected: int) -> None:
    if wrong := [number for number in result.flatten().tolist() if number != expected]:
        raise ArithmeticError(f"it computed {wrong[0]} in place of {expected}")


if __name__ == "__main__":
    kind, own, size, file = sys.argv[1:]
    run(kind == "cuda", int(own), int(size), Path(file), lambda name: print(f"{BEGINS}{name}"))
