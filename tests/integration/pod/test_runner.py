"""The runner of a program and its reaper, as real processes."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from kubectl_nrl.local.job import private_ray
from nrl_api.protocol.channel import Channel
from nrl_api.protocol.job_config import JobConfig
from nrl_operator.manifests.jobs import runner_arguments
from nrl_operator.reporter.programs.program import ProgramMonitor
from nrl_pod import processes
from nrl_pod.entrypoint.config import RunnerConfig
from nrl_pod.entrypoint.reaper import ReapedProgram
from nrl_pod.entrypoint.runner import Runner
from tests.support.common import PROGRAM, spec

# A plain child, one in a session of its own, and a daemon with no parent and none of the program's variables.
PARENT = """
import subprocess, sys, time
children = [subprocess.Popen(["sleep", "100"], start_new_session=alone).pid for alone in (False, True)]
daemon = subprocess.check_output(["sh", "-c", "sleep 100 >/dev/null & echo $!"], env={}, start_new_session=True)
open("pids.tmp", "w").write(" ".join(map(str, [*children, int(daemon)])))
__import__("os").rename("pids.tmp", "pids")
sys.exit(3) if sys.argv[1] == "exits" else time.sleep(100)
"""
RUNNER = """
import json, sys, time
from nrl_pod.entrypoint.reaper import ReapedProgram
program = ReapedProgram(*json.loads(sys.argv[1]))
time.sleep(100)
"""


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def marked(folder, attempt="1"):
    return dict(os.environ) | {processes.MARK: processes.mark_of(str(folder), attempt)}


def children_in(folder):
    until((folder / "pids").exists)
    return [int(pid) for pid in (folder / "pids").read_text().split()]


@pytest.mark.parametrize(("action", "code"), [("exits", 3), ("terminate", -15), ("kill", -9)])
def test_a_programs_children_are_gone_once_it_has_ended(tmp_path, action, code):
    program = ReapedProgram([sys.executable, "-c", PARENT, action], tmp_path, marked(tmp_path))
    children = children_in(tmp_path)
    if action != "exits":
        assert all(map(is_alive, children))
        getattr(program, action)()
    until(lambda: program.poll() is not None)
    assert program.poll() == code
    assert list(filter(is_alive, children)) == []


def test_they_also_end_when_the_runner_is_killed(tmp_path):
    arguments = [[sys.executable, "-c", PARENT, "waits"], str(tmp_path), marked(tmp_path)]
    with subprocess.Popen([sys.executable, "-c", RUNNER, json.dumps(arguments)]) as runner:
        children = children_in(tmp_path)
        runner.kill()
    until(lambda: not any(map(is_alive, children)))


def test_only_what_an_earlier_attempt_left_in_this_pod_is_ended(tmp_path):
    environments = [marked(tmp_path, "1"), marked(tmp_path, "2"), marked(tmp_path / "other", "1"), None]
    sleepers = [subprocess.Popen(["sleep", "100"], env=environment) for environment in environments]
    try:
        until(lambda: all(Path(f"/proc/{sleeper.pid}/environ").read_bytes() for sleeper in sleepers))
        processes.end_leftovers(str(tmp_path), processes.mark_of(str(tmp_path), "2"))
        assert sleepers[0].wait(10) == -9
        assert [sleeper.poll() for sleeper in sleepers[1:]] == [None] * 3
    finally:
        for sleeper in sleepers:
            sleeper.kill()
            sleeper.wait()


def job_config_in(folder, attempt=1, **changes):
    channel = folder / f"channel-{attempt}"
    channel.mkdir()
    paths = {"run_directory": str(folder / "run"), "channel": str(channel), "door": str(channel)}
    return JobConfig(name="a", attempt=attempt, spec=spec(**PROGRAM | changes), **paths)


@pytest.mark.parametrize(("stopped", "result"), [(True, ("Stopped", None)), (False, ("Failed", "Stalled"))])
def test_a_runner_whose_config_never_comes_ends_on_a_stop_or_in_time(tmp_path, stopped, result):
    job_config = job_config_in(tmp_path, deadlines={"startSeconds": 3600 if stopped else 1})
    program = ProgramMonitor(job_config)
    channel = Channel(Path(job_config.channel), 1)
    program.install_runner()
    if stopped:
        channel.request_stop()
    subprocess.run([sys.executable, *runner_arguments(job_config)], timeout=60, check=False)
    ended = program.summary([]).ended
    assert (ended.outcome, ended.cause) == result


@pytest.mark.parametrize(
    ("newest", "is_gone"),
    [
        ("run/ck-20", True),
        ("run/saves/ck-20", True),
        ("head/ck-20", True),
        ("claim/ck-20", True),
        ("claim/saves/removed/ck-20", True),
        ("relative/ck-20", True),
        # What the head has of a volume that only workers mount, by whichever template.
        ("workers/ck-20", False),
        ("mnt/ck-20", False),
        ("opt/mount-point", False),
        ("claim/mount-point/ck-20", False),
        ("claim/mount-point/saves/ck-20", False),
    ],
)
def test_a_checkpoint_is_passed_over_only_where_the_head_would_see_it(tmp_path, monkeypatch, newest, is_gone):
    """The parts of the runner that need Ray are replaced, and folders stand in for volumes."""
    monkeypatch.setattr(Runner, "_join_ray", lambda *_: None)
    monkeypatch.setattr(Runner, "_supervise", lambda _, program, agents: until(lambda: program.poll() is not None))
    monkeypatch.setattr("nrl_pod.entrypoint.runner._clear_ray", lambda: None)
    for folder in ("head/ck-10", "mnt", "opt/tool", "claim/mount-point", "claim/saves/other"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "claim")
    job_config = job_config_in(tmp_path)
    first = ProgramMonitor(job_config)
    first.prepare()
    paths = {10: tmp_path / "head/ck-10", 20: newest if newest.startswith("relative") else tmp_path / newest}
    lines = (json.dumps({"step": step, "checkpoint": str(path)}) + "\n" for step, path in paths.items())
    Path(job_config.channel, "progress.jsonl").write_text("".join(lines))
    first.catch_up(None)

    command = ["sh", "-c", f'printf %s "$NRL_CHECKPOINT" > {tmp_path}/given']
    mounts = [{"mountPath": str(tmp_path / "claim"), "persistentVolumeClaim": {"claimName": "shared"}}]
    job_config = job_config_in(tmp_path, 2, entrypoint=command, mounts=mounts)
    second = ProgramMonitor(job_config)
    second.prepare()
    Runner(RunnerConfig.load(Path(runner_arguments(job_config)[-1]))).run()
    second.catch_up(None)
    assert (tmp_path / "given").read_text() == str(paths[10 if is_gone else 20])
    assert [checkpoint.step for checkpoint in second.summary([]).checkpoints] == ([10] if is_gone else [20, 10])


QUERIES_A_NODE_AGENT = """
import os, subprocess, sys, ray
from pathlib import Path
from nrl_pod import processes
from nrl_pod.node_agent.agent_group import NodeAgentGroup
from nrl_pod.node_agent.roles import WorkerRole

pod_folder = sys.argv[1]
marks = [processes.mark_of(pod_folder, attempt) for attempt in "12"]
earlier, current = (subprocess.Popen(["sleep", "200"], env={**os.environ, processes.MARK: mark}) for mark in marks)
ray.init("local", num_cpus=1, resources={"nrl-trainer": 1}, include_dashboard=False)
for package in ("nrl_api", "nrl_pod"):
    ray.cloudpickle.register_pickle_by_value(sys.modules[package])
agents = NodeAgentGroup(Path(pod_folder), [WorkerRole("trainer", "nrl-trainer", 1, 0)], None, marks[1])
agents.poll_termination()
print(earlier.wait(100), current.poll())
agents.end_processes()
print(current.wait(20))
"""


@pytest.mark.slow
def test_a_node_agent_ends_what_an_earlier_attempt_left_and_later_what_this_one_has(tmp_path):
    """On a real Ray, with this machine as its one worker pod."""
    command = [sys.executable, "-c", QUERIES_A_NODE_AGENT, tmp_path]
    environment = dict(os.environ) | private_ray()
    assert subprocess.check_output(command, env=environment, text=True, timeout=300).endswith("-9 None\n-9\n")
