"""These tests run only on the simulated GPU. In any other run, test_gpu_simulation.py starts a process for them."""

import pytest

from tests import simulated_gpu
from tests.integration.trainer.conftest import world  # noqa: F401

collect_ignore_glob = [] if simulated_gpu.is_active() else ["test_*.py"]


def pytest_pycollect_makemodule(module_path):
    if not simulated_gpu.is_active():
        raise pytest.UsageError(
            f"{module_path.name} needs the simulated GPU; run `make test-gpu-sim TESTS={module_path}`"
        )
