"""The part that says what the others ran on."""

import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

from bench.gpu.errors import CheckFailedError
from nrl_api import __version__

_LIBRARIES = ("transformers", "peft", "triton", "megatron-core", "transformer-engine", "pydantic")


def measure(folder: Path, *, tiny: bool) -> dict[str, Any]:
    versions = {"nrl": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {
        name: distribution.version for name in _LIBRARIES for distribution in metadata.distributions(name=name)
    }
    host = {"cores": len(os.sched_getaffinity(0)), "hostGiB": psutil.virtual_memory().total / 2**30}
    if not torch.cuda.is_available():
        raise CheckFailedError(["PyTorch finds no GPU here"], host | {"versions": versions})
    gpu = torch.cuda.get_device_properties(0)
    return {"gpu": gpu.name, "gpuGiB": gpu.total_memory / 2**30} | host | {"versions": versions}
