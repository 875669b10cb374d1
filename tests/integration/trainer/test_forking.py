"""A reward that forks, in a process with real Ray."""

import subprocess
import sys

import pytest

REWARD = """
import multiprocessing, time

def pooled():
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
    child.start()
    time.sleep(1)
    child.terminate()
    child.join()
    return child.exitcode
"""
DRIVER = """
import pathlib, ray
from nrl_trainer import user_code

def score():
    return user_code.load("pooled:pooled", pathlib.Path.cwd(), "spec.rewards")()

ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=10**8)
print("exit codes", score(), ray.get(ray.remote(score).remote()))
"""


@pytest.mark.slow
def test_a_forked_child_ends_without_rays_crash_stacks(tmp_path):
    (tmp_path / "pooled.py").write_text(REWARD)
    result = subprocess.run([sys.executable, "-c", DRIVER], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "SIGTERM received" not in result.stdout + result.stderr
    assert "exit codes -15 -15" in result.stdout
