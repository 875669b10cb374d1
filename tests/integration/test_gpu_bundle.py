"""The bundle for a bare GPU machine: its runner, its stand-in for Ray, and its command on the simulated GPU."""

import json
import math
import os
import struct
import subprocess
import sys
import tarfile
from pathlib import Path

import psutil
import pytest

from bench.gpu import hopper_vllm
from bench.gpu.__main__ import PARTS
from bench.gpu.pack import pack
from bench.gpu.runner import BundlePart, PartRunner
from bench.gpu.stand_in import ray
from tests.support.common import CHECKOUT

# Triton's interpreter takes minutes for each of their steps.
TOO_SLOW_TO_SIMULATE = ("vllm-lora", "vllm-top-p")
PART_MODULE = """
import os, subprocess, time
from bench.gpu.errors import CheckFailedError

def measure(folder, *, tiny, how):
    if how == "raises":
        raise ValueError("no such kernel")
    if how == "misses":
        raise CheckFailedError(["the gap is too large"], {"gap": 3.0})
    if how == "crashes":
        print("an illegal address")
        os._exit(7)
    if how == "hangs":
        child = subprocess.Popen(["sh", "-c", "trap '' USR1 TERM; exec sleep 600"])
        (folder / "child").write_text(str(child.pid))
        time.sleep(600)
    return {"tiny": tiny, "before": (folder / "results.json").read_text()}
"""
ACTOR_MODULE = """
import os

class Counter:
    total = 0

    def add(self, amount):
        self.total += amount
        return self.total

    def fail(self):
        raise FileNotFoundError("no such checkpoint")

    def die(self):
        os._exit(3)
"""


@pytest.fixture
def run_parts(tmp_path, monkeypatch):
    (tmp_path / "made_up_part.py").write_text(PART_MODULE)
    monkeypatch.syspath_prepend(tmp_path)

    def run(*parts, seconds=math.inf):
        output = tmp_path / "results.json"
        passed = PartRunner(output, tmp_path, tiny=True, seconds=seconds).run(parts)
        return passed, json.loads(output.read_text())

    return run


def part(how, seconds=120, timed=False):
    return BundlePart(how, "made_up_part", seconds, timed, {"how": how})


def test_a_failing_part_does_not_stop_the_others(run_parts, capsys):
    passed, results = run_parts(part("works", timed=True), part("raises"), part("misses"), part("crashes"))
    parts = results["parts"]
    assert not passed
    assert not results["passed"]
    assert [name for name in parts if parts[name]["passed"]] == ["works"]
    assert parts["raises"]["error"] == "ValueError: no such kernel"
    assert "made_up_part.py" in parts["raises"]["traceback"]
    assert parts["misses"]["figures"] == {"gap": 3.0}
    assert parts["crashes"]["error"] == "its process ended with code 7"
    assert parts["crashes"]["log"] == ["an illegal address"]
    assert capsys.readouterr().out.count("FAILED") == 3


def test_a_timed_part_begins_once_the_others_are_recorded(run_parts):
    passed, results = run_parts(part("timed", timed=True), part("first"), part("second"))
    assert passed
    assert json.loads(results["parts"]["timed"]["figures"]["before"])["unfinished"] == ["timed"]


def test_a_part_that_hangs_ends_with_its_children_and_leaves_its_stack(run_parts, tmp_path):
    _, results = run_parts(part("hangs"), part("late", timed=True), seconds=5)
    assert results["parts"]["hangs"]["error"] == "it did not end in 5 s"
    assert any("made_up_part.py" in line for line in results["parts"]["hangs"]["log"])
    assert results["parts"]["late"]["error"].startswith("no time was left")
    child = int((tmp_path / "child").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_the_stand_in_orders_calls_and_passes_on_results_and_errors(tmp_path, monkeypatch):
    (tmp_path / "made_up_actor.py").write_text(ACTOR_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(CHECKOUT / "bench/gpu/stand_in")  # For the actor's process.
    from made_up_actor import Counter

    actor = ray.remote(Counter).remote()
    try:
        first = actor.add.remote(2)
        assert ray.get([first, actor.add.remote(first), actor.add.remote(amount=1)]) == [2, 4, 5]
        assert ray.get(actor.add.remote(ray.put(3))) == 8
        with pytest.raises(FileNotFoundError, match="no such checkpoint") as raised:
            ray.get(actor.add.remote(actor.fail.remote()))
        assert isinstance(raised.value, ray.exceptions.RayTaskError)
        with pytest.raises(ray.exceptions.RayActorError, match="code 3"):
            ray.get(actor.die.remote())
    finally:
        ray.shutdown()


def test_a_trimmed_vllm_keeps_hoppers_machine_code_where_it_was(tmp_path):
    def library(ampere_code, hopper_ptx):
        entries = b"".join(
            struct.pack("<HHIQ12xI32x", kind, 257, 64, len(code), architecture) + code
            for kind, architecture, code in [(2, 80, ampere_code), (2, 90, b"hopper!!"), (1, 90, hopper_ptx)]
        )
        fat_binary = struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries
        return b"host code" + 2 * fat_binary + b"symbols"

    names = ["_C_stable_libtorch.abi3.so", "_moe_C_stable_libtorch.abi3.so"]
    for name in [*names, "vllm-rs"]:
        (tmp_path / name).write_bytes(library(b"ampere!!", b"some ptx"))
    hopper_vllm.trim(tmp_path)
    trimmed = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert trimmed == dict.fromkeys(names, library(bytes(8), bytes(8)))


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_command_passes_with_only_what_a_bare_machine_has_and_no_network(tmp_path):
    uv = Path(sys.executable).with_name("uv")
    python = tmp_path / "venv/bin/python"
    subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, tmp_path / "venv"], check=True)
    libraries = CHECKOUT / "bench/gpu/bare-machine.txt"
    subprocess.run([uv, "pip", "install", "--quiet", "--python", python, "--requirement", libraries], check=True)
    for absent in ("pydantic", "ray", "vllm", "megatron", "datasets"):
        assert subprocess.run([python, "-I", "-c", f"import {absent}"], capture_output=True).returncode

    pack(tmp_path / "bundle.tar.xz")
    with tarfile.open(tmp_path / "bundle.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    only_loopback = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    simulated = [sys.executable, "-m", "tests.simulated_gpu"]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    names = [part.name for part in PARTS if part.name not in TOO_SLOW_TO_SIMULATE]
    command = subprocess.run(
        [*only_loopback, *simulated, "./run", "--tiny", tmp_path / "results.json", *names],
        cwd=tmp_path / "gpu-bundle",
        env=environment | {"PYTHON": str(python), "OMP_NUM_THREADS": "1"},
    )

    parts = json.loads((tmp_path / "results.json").read_text())["parts"]
    assert {name: outcome for name, outcome in parts.items() if not outcome["passed"]} == {}
    assert parts.keys() == {"machine", *names}
    assert parts["machine"]["figures"]["versions"]["torch"].startswith("2.11.0")
    assert parts["vllm"]["figures"]["peakGpuGiB"].keys() == {"TrainWorker", "EngineWorker"}
    assert command.returncode == 0
