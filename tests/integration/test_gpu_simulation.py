"""Runs tests/gpu in a process of its own, since no other test may see the simulated GPUs."""

import platform
import subprocess
import sys

import pytest

from tests.support.common import CHECKOUT

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="the simulated GPU needs Linux")


@pytest.mark.timeout(3600)  # Each test within has the usual limit.
@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)], ids=["quick", "slow"])
def test_the_gpu_tests_pass_on_the_simulated_gpu(marks):
    simulation = [sys.executable, "-m", "tests.simulated_gpu", "--gpus", "4", "--transformer-engine"]
    tests = [sys.executable, "-m", "pytest", "-m", marks, "--tb=short", "tests/gpu"]
    done = subprocess.run([*simulation, *tests], cwd=CHECKOUT)
    assert done.returncode == 0, "their report is in the captured output; `make test-gpu-sim` runs them directly"
