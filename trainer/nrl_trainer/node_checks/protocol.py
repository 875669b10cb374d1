"""The names of the node checks, which `worker_checks` and its `device_checks` subprocesses share."""

from enum import StrEnum

# A subprocess prints this and a check's name as it begins the check, so that a crash can be attributed to it.
PROGRESS_PREFIX = "Checking "


class NodeCheck(StrEnum):
    """The checks in the order in which they run. A value completes the message "failed its check of ..."."""

    IMPORTS = "its imports"
    CPU_KERNEL = "a CPU kernel"
    CUDA_KERNEL = "a CUDA kernel"
    CUDNN = "cuDNN"
    COLLECTIVE = "a collective"
