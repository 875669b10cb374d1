"""The wordings are from the source or the binaries of the pinned torch, NCCL, CUDA, cuDNN, vLLM and Ray."""

import os
import re
import subprocess
import sys
import time

import pytest

from nrl_api.protocol import known_faults
from nrl_api.protocol.known_faults import KNOWN_FAULTS

WORDINGS = {
    "Missing cuDNN": [
        "OSError: libcudnn_adv.so.9: cannot open shared object file: No such file or directory",
        "Unable to load any of {libcudnn_ops.so.9.1.0, libcudnn_ops.so.9.1, libcudnn_ops.so.9, libcudnn_ops.so}",
        "Invalid handle. Cannot load symbol cudnnCreateTensorDescriptor",
        "RuntimeError: cuDNN version incompatibility: PyTorch was compiled  against (9, 20, 0) but found runtime",
        "RuntimeError: cuDNN error: CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED",
    ],
    "Missing module": [
        "/usr/local/bin/python: No module named nrl_trainer",
        "\x1b[36m(Rank pid=7)\x1b[0m ModuleNotFoundError: No module named 'raytracer'",
        "ray.exceptions.ActorDiedError: The actor died\nModuleNotFoundError: No module named 'vllm'",
    ],
    "CUDA out of memory": [
        "torch.AcceleratorError: CUDA error: out of memory",
        "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:94\nCuda failure 2 'out of memory'",
        "ValueError: No available memory for the cache blocks. Try increasing `gpu_memory_utilization`",
        "WARNING 12-25 model_runner.py:88] CUDA out of memory. Tried to allocate 2.00 GiB",
    ],
    "Driver too old": [
        "torch.AcceleratorError: CUDA error: CUDA driver version is insufficient for CUDA runtime version",
        "CUDA error: the provided PTX was compiled with an unsupported toolchain.",
        "Error 803: system has unsupported display driver / cuda driver combination",
    ],
    "NCCL time-out": [
        "torch.distributed.DistBackendError: [Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7,"
        " OpType=ALLREDUCE) ran for 600012 milliseconds before timing out.",
        "[PG ID 0 Rank 0] ProcessGroupNCCL's watchdog got stuck for 480 seconds",
        "DistBackendError: [1] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d key-value"
        " store by key '0', but store->get('0') got error: wait timeout after 600000ms",
    ],
    "Small /dev/shm": [
        "DistBackendError: NCCL error\nLast error:\nError while creating shared memory segment /dev/shm/nccl-a1B2c3"
        " (size 9637888), error: No space left on device (28)",
        "RuntimeError: Insufficient space in /dev/shm for the queue: 160 MiB required, 64 MiB free.",
        "RuntimeError: unable to allocate shared memory(shm) for file </torch_9_1_0>: No space left on device (28)",
        "ERROR: Unexpected bus error encountered in worker. This might be caused by insufficient shared memory (shm).",
        "ValueError: The configured object store size (20.0 GB) exceeds /dev/shm size (0.06 GB).",
    ],
    "Too little lockable memory": [
        "DistBackendError: NCCL error in: NCCLUtils.cpp:94, unhandled system error (run with NCCL_DEBUG=INFO for"
        " details)\nLast error:\nCall to ibv_reg_mr_iova2 failed with error Cannot allocate memory",
        "misc/ibvwrap.cc:278 NCCL WARN Call to ibv_create_cq failed with error Cannot allocate memory",
    ],
    "Broken Ray install": [
        "/bin/sh: 1: ray: not found",
        "ModuleNotFoundError: No module named 'ray._raylet'",
        "/usr/bin/python: No module named ray",
        "Exception: Cannot include dashboard with missing packages.",
        "RuntimeError: The Ray jobs CLI & SDK require the ray[default] installation: `pip install 'ray[default]'`",
        "RuntimeError: Version mismatch: The cluster was started with:\n    Ray: 2.61.0\n    Python: 3.12.3",
    ],
    None: [
        "",
        "KeyError: 'array: not found'",
        "WARNING: The object store is using /tmp instead of /dev/shm because /dev/shm has only 67108864 bytes",
        "WARNING 12-25 interface.py:229] Failed to import from vllm._C: No module named 'vllm._C'\nKeyError: 'x'",
        "layers.py:4: UserWarning: falling back: No module named 'apex'",
        "Python patch version mismatch: The cluster was started with:",
    ],
}


@pytest.mark.parametrize(("name", "text"), [(name, text) for name, texts in WORDINGS.items() for text in texts])
def test_a_wording_finds_its_fault(name, text):
    assert getattr(known_faults.find(f"Starting\n{text}"), "name", None) == name


@pytest.mark.parametrize("fault", KNOWN_FAULTS, ids=lambda fault: fault.name)
def test_the_documented_example_and_the_name_lead_back_to_it(fault):
    assert known_faults.find(fault.example) is known_faults.by_name(fault.diagnosis.signature) is fault


def test_a_name_from_another_version_is_no_error():
    assert known_faults.by_name("Newer fault") is None


def test_what_bash_prints_without_ray_and_what_a_broken_ray_does(tmp_path):
    (tmp_path / "click.py").write_text("import not_installed")
    for path in (tmp_path, f"{sys.prefix}/bin"):
        environment = os.environ | {"PATH": str(path), "PYTHONPATH": str(tmp_path), "LC_ALL": "C"}
        result = subprocess.run(["/bin/bash", "-c", "ray --version"], env=environment, capture_output=True, text=True)
        assert known_faults.find(result.stderr).name == "Broken Ray install", result.stderr


def test_a_search_takes_linear_time():
    for fault in KNOWN_FAULTS:
        assert not re.search(r"[*+]|,\}", re.sub(r"\\.", "", fault.pattern)), fault.name
    began = time.process_time()
    for fragment in ("libcudnn", "retrieving ncclUniqueId", "\x1b[1;", " ", "\n"):
        assert known_faults.find(fragment * (10**5 // len(fragment))) is None
    assert time.process_time() - began < 5
