"""Simulated H100s, on which the tests run the product's CUDA branches. docs/simulated-gpu.md is the guide.

    environment()  ->  LD_PRELOAD: cuda/*.c, in place of NVIDIA's runtime, driver and NVML
                   ->  startup/sitecustomize.py  ->  imports.py, which waits for a library to be imported
                           torch: dispatcher.py runs each CUDA kernel on the CPU, in the same memory
                           Transformer Engine: te/ stands in for its compiled module
                           Triton: triton_interpreter.py

Every simulated process imports this module as it starts, so it imports next to nothing itself.
"""

import os

H100_MEMORY_MIB = 81559


def is_active():
    """Whether this process runs in the simulation."""
    return "SIMULATED_GPU_COUNT" in os.environ


def environment(gpus=1, memory_mib=H100_MEMORY_MIB, transformer_engine=False):
    """The variables to add to a process's environment, so that it and all below it see a machine with simulated GPUs.

    Each call makes a machine of its own, which lasts as long as the calling process.
    """
    import ctypes

    from tests.simulated_gpu import build

    libraries = build.libraries()
    ledger = ctypes.CDLL(None).memfd_create(b"simulated-gpu-ledger", 0)  # Not every Python has os.memfd_create.
    variables = {
        "SIMULATED_GPU_COUNT": str(gpus),
        "SIMULATED_GPU_MEMORY_MIB": str(memory_mib),
        "SIMULATED_GPU_LEDGER": f"/proc/{os.getpid()}/fd/{ledger}",
        "SIMULATED_GPU_STARTUP": str(build.HERE / "startup"),
        "LD_PRELOAD": str(libraries / build.RUNTIME),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(libraries), os.environ.get("LD_LIBRARY_PATH")])),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        "GLOO_SOCKET_IFNAME": "lo",
        # Nothing can be compiled for a card that is not there.
        "TORCHDYNAMO_DISABLE": "1",
        "TORCH_DISABLE_NATIVE_JIT": "1",
        "TRITON_INTERPRET": "1",
    }
    if transformer_engine:
        variables["SIMULATED_GPU_PACKAGES"] = str(build.cuda_image_package("transformer-engine"))
        variables["NVTE_PROJECT_BUILDING"] = "1"  # So that it does not look for its compiled library.
    return variables
