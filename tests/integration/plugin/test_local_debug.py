"""`launch --local` with `spec.debug`: pdb comes up in the same terminal, for whichever process pauses."""

import os
import shutil
import subprocess
import time

import pytest

from nrl_api.storage.run_directory import RunDirectory
from tests.support.common import PLUGIN, tiny_run, write_manifest
from tests.support.forks import fork_trainer

pytestmark = pytest.mark.slow
LIMIT_SECONDS = 20
REWARD = """
def curious(completions, **_):
    count = len(completions)
    breakpoint()
    return [float(len(str(text)) % 3 + index % 2) for index, text in enumerate(completions)]

def broken(completions, **_):
    grades = {"known": 1}
    return [grades["unknown"]]
"""


@pytest.fixture
def launch(project, tmp_path):
    folder = shutil.copytree(project, tmp_path / "project")
    started = []
    (folder / "nosy.py").write_text(REWARD)

    def start(reward, **changes):
        document = tiny_run(debug=True, storage=None, rewards=[{"name": f"nosy:{reward}"}], **changes)
        file = write_manifest(folder / "run.yaml", document)
        paths = ":".join(filter(None, [str(tmp_path / "forks"), os.environ.get("PYTHONPATH")]))
        process = subprocess.Popen(
            [PLUGIN, "launch", "-f", file, "--local", "--output", tmp_path / "out"],
            env=os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": paths},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()


def until_the_prompt(process, typed=None):
    if typed:
        print(typed, file=process.stdin, flush=True)
    output = ""
    while not output.endswith("(Pdb) "):
        output += process.stdout.read(1) or pytest.fail(output)
    return output


def test_a_rank_an_engine_and_a_reward_pause_beyond_the_time_outs_and_so_does_an_exception(launch, tmp_path):
    fork_trainer(
        tmp_path / "forks",
        ("weights/sender.py", "self._shards = group_by_name(", "if dist.get_rank() == 1: breakpoint()"),
        ("engines/transformers_engine.py", "completions = next(", "breakpoint()"),
        (
            "backends/fsdp/backend.py",
            "optimizer_state.clip_gradients(",
            "assert dist.get_rank() == 0, 'the fork is at fault'",
        ),
    )
    run = launch(
        "curious",
        cluster={"trainer": {"replicas": 2}, "rollout": {}},
        deadlines={"stallSeconds": LIMIT_SECONDS},
        rollout={"weightSync": {"timeoutSeconds": LIMIT_SECONDS}},
    )
    assert "Rank 1 (process" in until_the_prompt(run)
    time.sleep(LIMIT_SECONDS + 3)
    assert "An engine (process" in until_the_prompt(run, "skip")
    assert "The driver (process" in until_the_prompt(run, "skip")
    assert "12\n" in until_the_prompt(run, "p count")
    assert "in optimizer_step after AssertionError: the fork is at fault" in until_the_prompt(run, "c")
    assert "True\n" in until_the_prompt(run, "p grad_norm > 0")
    output = run.communicate("c\n")[0]
    assert (run.returncode, output.splitlines()[-1]) == (1, "error: AssertionError: the fork is at fault")


def test_leaving_the_debugger_stops_the_run_with_a_checkpoint(launch, tmp_path):
    run = launch("curious")
    output = run.communicate("c\nq\n")[0]
    (saved,) = RunDirectory(tmp_path / "out").checkpoints.complete()
    assert saved.step in (1, 2)  # The reward that is let go may end before it is interrupted.
    assert run.returncode == 1
    assert f"error: Stopped after step {saved.step} of 4;" in output


def test_the_error_of_a_reward_that_fails_the_run_pauses_in_the_reward(launch):
    run = launch("broken")
    output = run.communicate("p grades\nc\n")[0]
    assert output.count("(process") == 1
    assert "in broken after KeyError" in output
    assert "{'known': 1}" in output
    assert run.returncode == 1
    assert "the reward nosy:broken failed" in output.splitlines()[-1]
