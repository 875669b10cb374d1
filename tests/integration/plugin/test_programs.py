"""`launch --local` with an entrypoint, on a real Ray."""

import json
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from nrl_api.storage.run_directory import RunDirectory
from tests.integration.pod.test_runner import is_alive
from tests.support.code_sources import fill
from tests.support.common import AWKWARD, CHECKOUT, PLUGIN, PROGRAM, manifest, write_manifest


def start(folder, entrypoint, *flags, **changes):
    file = write_manifest(
        folder / "run.yaml", manifest(**PROGRAM | {"entrypoint": entrypoint}, storage=None, **changes)
    )
    command = [PLUGIN, "launch", "-f", file, "--local", "--output", folder / "out", *flags]
    return subprocess.Popen(command, cwd="/", stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(process, code=0):
    output = process.communicate(timeout=200)[0]
    assert process.returncode == code, output
    return output


@pytest.mark.slow
def test_the_example_saves_on_a_stop_and_resumes_with_the_code_it_began_with(tmp_path):
    program = Path(shutil.copy(CHECKOUT / "examples/program/train.py", tmp_path))
    directory = RunDirectory(tmp_path / "out")
    command = ["python", "train.py", "12"]
    process = start(tmp_path, command)
    while not directory.metrics() and process.poll() is None:
        time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    assert "the same command resumes the run" in finish(process, code=1)
    stopped_at = directory.metrics()[-1]["step"]
    assert list(json.loads(directory.reported_checkpoints.read_text())) == [str(stopped_at)]

    program.write_text("raise SystemExit(3)")
    output = finish(start(tmp_path, command))
    assert "after 12 steps" in output
    assert "train.py has changed" in output
    assert [row["step"] for row in directory.metrics()] == list(range(1, 13))


@pytest.mark.slow
def test_arguments_arrive_intact_and_a_failure_is_explained(tmp_path):
    fill(tmp_path, {"show.py": "import json, sys\nprint(json.dumps(sys.argv[1:]))\nimport absent_module"})
    output = finish(start(tmp_path, ["python", "show.py", *AWKWARD]), code=1)
    assert json.dumps(AWKWARD) in output
    assert "error: The program exited with code 1: ModuleNotFoundError: No module named 'absent_module'" in output
    assert "spec.code.packages" in output
    assert "cannot run no-such-command: No such file" in finish(start(tmp_path, ["no-such-command"]), code=1)


@pytest.mark.slow
def test_a_program_that_stops_reporting_has_stalled(tmp_path):
    script = """echo '{"step": 1}' >> "$NRL_PROGRESS"; exec sleep 600"""
    process = start(tmp_path, ["sh", "-c", script], deadlines={"stallSeconds": 5})
    assert "reported no progress for 5 s" in finish(process, code=1)


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "code", "steps"), [("steps_a_slot=5", 0, 8), ("crash=true", 1, 1)])
def test_nemo_rls_stand_in(tmp_path, setting, code, steps):
    shutil.copy(CHECKOUT / "tests/support/nemo_stand_in.py", tmp_path)
    command = ["python", "nemo_stand_in.py", "--config", "recipe.yaml", f"+stand_in.{setting}"]
    finish(start(tmp_path, command, framework="nemo-rl"), code)
    rewards = [row["reward"] for row in RunDirectory(tmp_path / "out").metrics()]
    assert rewards == [step / 10 for step in range(1, steps + 1)]


@pytest.mark.slow
def test_a_stop_of_nemo_rls_stand_in_waits_for_its_next_checkpoint(tmp_path):
    shutil.copy(CHECKOUT / "tests/support/nemo_stand_in.py", tmp_path)
    command = ["python", "nemo_stand_in.py", "--config", "recipe.yaml", "+stand_in.step_seconds=5"]
    process = start(tmp_path, command, framework="nemo-rl")
    directory = RunDirectory(tmp_path / "out")
    while not directory.metrics() and process.poll() is None:
        time.sleep(0.1)
    time.sleep(1)
    process.send_signal(signal.SIGINT)
    assert "the same command resumes the run" in finish(process, code=1)
    assert [path.name for path in directory.checkpoints.path.glob("step_*")] == ["step_2"]


STARTS_DAEMONS = """
import os, subprocess, ray

def start():
    return subprocess.Popen(["sleep", "200"], start_new_session=True, stdout=subprocess.DEVNULL).pid

print("daemons", start(), ray.get(ray.remote(start).remote()))
os._exit(3)
"""


@pytest.mark.slow
def test_what_a_program_and_its_tasks_have_started_ends_with_it(tmp_path):
    fill(tmp_path, {"daemons.py": STARTS_DAEMONS})
    output = finish(start(tmp_path, ["python", "daemons.py"]), code=1)
    assert not any(map(is_alive, re.search(r"daemons (\d+) (\d+)", output).groups()))
