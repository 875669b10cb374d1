"""Small computations with known results, which show whether a device works.

`python -m nrl_trainer.node_checks.device_checks cuda|cpu INDEX COUNT FILE` checks one device. The processes for a
pod's other devices meet it at FILE for a collective.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from nrl_trainer.node_checks.protocol import PROGRESS_PREFIX, NodeCheck

_INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


def check_kernel(device: torch.device) -> None:
    ones = torch.ones(16, 16, device=device)
    _require_all_equal(ones @ ones, 16)


def check_cudnn(device: torch.device) -> None:
    if not torch.backends.cudnn.version():
        raise RuntimeError("torch was built without cuDNN")
    ones = torch.ones(1, 8, 4, 4, device=device)
    _require_all_equal(torch.nn.functional.conv2d(ones, ones), 128)


def check_collective(device: torch.device) -> None:
    """Checks an all-reduce. Every rank of the default process group must call it."""
    total = torch.tensor([dist.get_rank() + 1], device=device)
    world_size = dist.get_world_size()
    dist.all_reduce(total)
    _require_all_equal(total, world_size * (world_size + 1) // 2)


def check_device(
    gpu: bool, index: int, count: int, rendezvous_file: Path, on_begin: Callable[[NodeCheck], None]
) -> None:
    """Runs every check on one of this pod's `count` devices, and calls `on_begin` before each."""
    device = torch.device("cuda", index) if gpu else torch.device("cpu")
    on_begin(NodeCheck.CUDA_KERNEL if gpu else NodeCheck.CPU_KERNEL)
    if gpu:
        torch.cuda.set_device(device)
    check_kernel(device)
    if gpu:
        on_begin(NodeCheck.CUDNN)
        check_cudnn(device)
    on_begin(NodeCheck.COLLECTIVE)
    _init_process_group_on_loopback(gpu, index, count, rendezvous_file)
    try:
        check_collective(device)
    finally:
        dist.destroy_process_group()


def _init_process_group_on_loopback(gpu: bool, rank: int, world_size: int, rendezvous_file: Path) -> None:
    previous_interface = os.environ.get(_INTERFACE_VARIABLE)
    os.environ[_INTERFACE_VARIABLE] = "lo0" if sys.platform == "darwin" else "lo"
    try:
        dist.init_process_group("nccl" if gpu else "gloo", rendezvous_file.as_uri(), rank=rank, world_size=world_size)
    finally:
        del os.environ[_INTERFACE_VARIABLE]
        if previous_interface:
            os.environ[_INTERFACE_VARIABLE] = previous_interface


def _require_all_equal(result: Tensor, expected: int) -> None:
    for number in result.flatten().tolist():
        if number != expected:
            raise ArithmeticError(f"it computed {number} in place of {expected}")


def main() -> None:
    device_type, index, count, rendezvous_file = sys.argv[1:]
    check_device(
        gpu=device_type == "cuda",
        index=int(index),
        count=int(count),
        rendezvous_file=Path(rendezvous_file),
        on_begin=lambda check: print(f"{PROGRESS_PREFIX}{check}"),
    )


if __name__ == "__main__":
    main()
