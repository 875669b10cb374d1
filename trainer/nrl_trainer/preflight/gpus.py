"""The memory of a run's GPUs, as far as it can be known without one."""

import re
from dataclasses import dataclass

from nrl_api.errors import UserError
from nrl_api.spec.cluster import Cluster
from nrl_api.spec.pods import GPU_TYPE_LABEL, Workers

GIB = 2**30
# For labels that do not give it. Each is the most that a card of that name has, so that none is refused wrongly.
_GIB_BY_NAME = {"T4": 16, "L4": 24, "A10": 24, "A10G": 24, "A30": 24, "A40": 48, "L40": 48, "L40S": 48}
_GIB_BY_NAME |= {"H100-PCIE": 80, "H100-NVL": 94, "H200": 141, "B200": 192}


@dataclass(frozen=True)
class Gpu:
    """A type of GPU, and the memory that one has."""

    name: str
    bytes: int


def in_gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"


def from_label(label: str) -> Gpu | None:
    """Returns the GPU that a node's label names, or None if its size is unknown.

    The last size in the label counts, since that is a MIG slice's, as in NVIDIA-A100-SXM4-40GB-MIG-1g.5gb.
    """
    stated = re.findall(r"(?<![A-Z\d])(\d+)GB(?![A-Z\d])", label.upper())
    by_name = [size for name, size in _GIB_BY_NAME.items() if f"-{name}-" in f"-{label.upper()}-"]
    sizes = [*by_name, *map(int, stated)]
    return Gpu(label, sizes[-1] * GIB) if sizes else None


def of_pods(pods: Workers) -> Gpu | None:
    """Returns the GPU that the pods ask for, if they name one whose size is known."""
    label = pods.gpu_type or (pods.node_selector or {}).get(GPU_TYPE_LABEL)
    return from_label(label) if label else None


def of_this_machine(cluster: Cluster) -> Gpu:
    """Returns this machine's largest GPU, or raises if it has fewer than the run asks for."""
    import torch

    count = torch.cuda.device_count()
    if cluster.gpus > count:
        raise UserError(
            f"spec.cluster: the run asks for {cluster.gpus} GPUs, and this machine has {count}; "
            "ask for fewer, as with --set cluster.trainer.gpus=0"
        )
    cards = map(torch.cuda.get_device_properties, range(count))
    return max((Gpu(card.name, card.total_memory) for card in cards), key=lambda gpu: gpu.bytes)
