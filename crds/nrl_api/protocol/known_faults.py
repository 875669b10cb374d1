"""Faults that are known by their text. The status and the troubleshooting page both come from this table."""

import re
from dataclasses import dataclass

from nrl_api.causes import Cause
from nrl_api.redaction.ansi import strip_ansi
from nrl_api.status import Diagnosis

# Libraries tell in passing of all that they could not import.
_WARNING_LINE = re.compile(r"^.{0,120}?(?:\bWARNING\b|\bINFO\b|Warning: ).*", re.MULTILINE)
LOCKED_MEMORY_REMEDY = (
    "Have the nodes' administrator set `LimitMEMLOCK=infinity` in the systemd unit of containerd or CRI-O, and restart "
    "it. Until then, `NCCL_NET=Socket` in `spec.env` makes NCCL use TCP, which is slower."
)


@dataclass(frozen=True)
class KnownFault:
    """A fault that is recognized by its text, with what to tell the user about it."""

    name: str
    pattern: str  # Without unbounded repeats, so that a search takes linear time in any program's output.
    cause: Cause
    explanation: str
    remedy: str  # It must suit our trainer and a user's own program alike.
    example: str

    @property
    def diagnosis(self) -> Diagnosis:
        return Diagnosis(signature=self.name, cause=self.explanation, remedy=self.remedy)


# The first that matches counts, so a root cause comes before the secondary errors that it leads to.
KNOWN_FAULTS = (
    KnownFault(
        "GPU fault",
        r"\bXid\b|\bECC error|uncorrectable NVLink|fallen off the bus|GPU is lost|cudaErrorECC"
        r"|CUDA-capable device\(s\) is/are busy or unavailable",
        Cause.GPU_FAULT,
        "A GPU or its link has failed.",
        "Have the cluster's administrator look at the node. The run keeps off it until it is stopped.",
        "CUDA error: uncorrectable ECC error encountered",
    ),
    KnownFault(
        "Driver too old",
        r"NVIDIA driver on your system is too old|CUDA driver version is insufficient"
        r"|PTX was compiled with an unsupported toolchain|forward compatibility was attempted on non supported HW"
        r"|unsupported display driver / cuda driver combination|unsatisfied condition: cuda>=",
        Cause.BAD_SETUP,
        "The node's NVIDIA driver does not support the image's version of CUDA.",
        "Have the driver upgraded, choose other nodes with `gpuType` or `nodeSelector`, "
        "or set `spec.image` to one with an older CUDA.",
        "RuntimeError: The NVIDIA driver on your system is too old (found version 12040).",
    ),
    KnownFault(
        "No driver",
        r"Found no NVIDIA driver on your system|libcuda\.so\.1: cannot open shared object file",
        Cause.BAD_SETUP,
        "The process uses CUDA, and its pod has no NVIDIA driver.",
        "Use CUDA only in pods with `gpus`; the head, where rewards run, has none. "
        "If the cluster needs `runtimeClassName: nvidia`, set it in the `podTemplate`.",
        "RuntimeError: Found no NVIDIA driver on your system.",
    ),
    KnownFault(
        "Image not built for this GPU",
        r"no kernel image is available for execution|Torch not compiled with CUDA enabled",
        Cause.BAD_SETUP,
        "A library in the image has no code for this kind of GPU.",
        "Set `spec.image` to one that is built for it, or choose another `gpuType`.",
        "CUDA error: no kernel image is available for execution on the device",
    ),
    KnownFault(
        "Missing cuDNN",
        r"libcudnn[\w.]{0,60}: cannot open shared object file|Unable to load any of \{libcudnn"
        r"|Cannot load symbol cudnn|cuDNN version incompatibility|torch was built without cuDNN"
        r"|CUDNN_STATUS_SUBLIBRARY_(?:LOADING_FAILED|VERSION_MISMATCH)",
        Cause.BAD_SETUP,
        "cuDNN is missing, or is not the version that torch or Transformer Engine was built with.",
        "Install the `nvidia-cudnn` package that torch requires into the image, "
        "and take any other cuDNN off `LD_LIBRARY_PATH`.",
        "ImportError: libcudnn.so.9: cannot open shared object file: No such file or directory",
    ),
    KnownFault(
        "Broken Ray install",
        r"""\bray: (?:command )?not found|"ray": executable file not found|/bin/ray: (?:cannot execute|/)"""
        r"|No module named '?ray(?![\w-])|Cannot include dashboard with missing packages|requires? the ray\[default\]"
        r"""|from ray\.scripts\.scripts import main|ray/scripts/scripts\.py", line \d{1,6}, in <module>"""
        r"|Version mismatch: The cluster was started with|Ray is not usable",
        Cause.BAD_SETUP,
        "Ray is missing from the image, is incomplete, or differs between the pods.",
        "Install `ray[default]` into the image with `ray` on its PATH, and give all pods the same Ray and Python. "
        "`spec.code.packages` comes too late for Ray.",
        "/bin/bash: line 1: ray: command not found",
    ),
    KnownFault(
        "Missing module",
        r": No module named ",
        Cause.BAD_SETUP,
        "Python cannot find a module that the code imports.",
        "Add its package to `spec.code.packages` or to the image. "
        "If it is your own, keep it in the project's folder, and out of `.gitignore` and `.nrlignore`.",
        "ModuleNotFoundError: No module named 'rapidfuzz'",
    ),
    KnownFault(
        "Small /dev/shm",
        r"Error while (?:creating|attaching to) shared memory segment /dev/shm|Insufficient space in /dev/shm"
        r"|exceeds /dev/shm size|insufficient shared memory \(shm\)"
        r"|unable to (?:write to|allocate shared memory\(shm\) for) file </torch_",
        Cause.BAD_SETUP,
        "The pod's shared memory, `/dev/shm`, is full.",
        "Raise the role's `memory` in `spec.cluster`, by which KubeRay sizes it, "
        "or mount a larger `emptyDir` with `medium: Memory` there in the `podTemplate`.",
        "Error while creating shared memory segment /dev/shm/nccl-Vx3k9a (size 9637888)",
    ),
    KnownFault(
        "Too little lockable memory",
        r"ibv_(?:reg_mr|reg_mr_iova2|create_cq|create_qp) failed with error Cannot allocate memory"
        r"|but may lock only \d{1,12} KiB of memory",
        Cause.BAD_SETUP,
        "InfiniBand needs locked memory, and the container's limit, `ulimit -l`, is too low.",
        LOCKED_MEMORY_REMEDY,
        "Call to ibv_reg_mr failed with error Cannot allocate memory",
    ),
    KnownFault(
        "CUDA out of memory",
        r"CUDA out of memory|CUDA error: out of memory|CUBLAS_STATUS_ALLOC_FAILED|Cuda failure (?:2 )?'out of memory'"
        r"|No available memory for the cache blocks|larger than the available KV cache",
        Cause.GPU_MEMORY,
        "A GPU's memory ran out, and no setting that nrl changes by itself is left to try.",
        "Use more or larger GPUs, or shorter samples; for an engine, raise `spec.rollout.tensorParallel`. In a "
        "program of your own, lower the micro-batch or the sequence length.",
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 GiB.",
    ),
    KnownFault(
        "Host out of memory",
        r"^MemoryError|DefaultCPUAllocator|node (?:running|was running) low on memory",
        Cause.HOST_MEMORY,
        "A pod's memory ran out.",
        "Raise the role's `memory` in `spec.cluster`.",
        "RuntimeError: DefaultCPUAllocator: can't allocate memory",
    ),
    KnownFault(
        "Non-finite gradient",
        r"^FloatingPointError",
        Cause.NON_FINITE,
        "Numbers in the training are infinite or NaN, and skipping updates did not help.",
        "Lower the learning rate, or train in float32.",
        "FloatingPointError: no gradient of the policy was finite in 3 steps in a row",
    ),
    KnownFault(
        "NCCL time-out",
        r"Watchdog caught collective operation timeout|ProcessGroupNCCL's watchdog got stuck"
        r"|Some NCCL operations have failed or timed out|dump signal due to a collective timeout"
        r"|retrieving ncclUniqueId.{0,200}(?:[Tt]imeout|timed out)|NCCL did not answer",
        Cause.CRASHED,
        "A rank waited too long for the others: one is stuck or gone, or NCCL cannot reach it.",
        "Look for an earlier error of another rank in the log. If it happens at the start, let the pods reach each "
        "other on all ports, and set `NCCL_DEBUG=INFO` in `spec.env` to see whether `NCCL_SOCKET_IFNAME` is needed.",
        "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE)",
    ),
    KnownFault(
        "Lost worker",
        r"(?:^|\.)(?:ActorDied|ActorUnavailable|ActorUnschedulable|RayActor|DistBackend|DistNetwork|DistStore)Error"
        r"|gloo/transport|NCCL error",
        Cause.CRASHED,
        "A worker's process died, or the connection to it broke.",
        "If it repeats, look in the log for that worker's last lines.",
        "ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task.",
    ),
)


def find(text: str) -> KnownFault | None:
    """Returns the first known fault that the text shows. The text must still have its line breaks."""
    text = strip_ansi(text)
    without_warnings = _WARNING_LINE.sub("", text)
    for fault in KNOWN_FAULTS:
        # A warning is too little evidence for a fault that is never retried.
        evidence = text if fault.cause.budget else without_warnings
        if re.search(fault.pattern, evidence, re.MULTILINE):
            return fault
    return None


def by_name(name: str | None) -> KnownFault | None:
    """Returns the fault of that name, or None, since a trainer of another version may know other names."""
    return next((fault for fault in KNOWN_FAULTS if fault.name == name), None)
