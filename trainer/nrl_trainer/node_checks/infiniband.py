"""Whether a worker may lock the memory that NCCL registers with an InfiniBand, RoCE or EFA device."""

import os
import re
import resource
from pathlib import Path

from nrl_api.errors import SetupError
from nrl_api.protocol import known_faults
from nrl_api.spec.training_spec import TrainingSpec

DEVICES = Path("/dev/infiniband")
PROCESS_STATUS = Path("/proc/self/status")
# Above the defaults of container runtimes, which are 64 MiB at most. A limit that someone chose is left to NCCL.
_LEAST_BYTES = 256 * 2**20
_CAP_IPC_LOCK = 14


def nccl_crosses_pods(spec: TrainingSpec) -> bool:
    """Whether ranks in several pods train together, or broadcast weights to engines in other pods.

    Within one pod NCCL uses NVLink or shared memory, and registers nothing.
    """
    trainer = spec.cluster.trainer
    rollout = spec.cluster.rollout
    if not (trainer.gpus and spec.has_train_workers):
        return False
    broadcasts = bool(rollout and rollout.gpus) and spec.rollout.weight_sync.method in ("auto", "broadcast")
    return trainer.replicas > 1 or (spec.has_engines and broadcasts)


def require_lockable_memory() -> None:
    """Raises this process's limit as far as it may, and fails if NCCL would use a device with too little."""
    if not any(DEVICES.glob("uverbs*")) or _uses_sockets():
        return
    _, limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
    if limit == resource.RLIM_INFINITY or limit >= _LEAST_BYTES or _has_ipc_lock():
        return
    raise SetupError(
        f"The pod {os.uname().nodename} has {DEVICES}, but may lock only {limit // 1024} KiB of memory, "
        f"which is too little for NCCL between pods. {known_faults.LOCKED_MEMORY_REMEDY}"
    )


def _uses_sockets() -> bool:
    return os.environ.get("NCCL_IB_DISABLE") == "1" or os.environ.get("NCCL_NET", "").lower() == "socket"


def _has_ipc_lock() -> bool:
    """Whether the process has the capability that lifts the limit, as root does in a pod that adds it."""
    (effective,) = re.findall(r"^CapEff:\s*(\w+)", PROCESS_STATUS.read_text(), re.MULTILINE)
    return bool(int(effective, 16) & 1 << _CAP_IPC_LOCK)
