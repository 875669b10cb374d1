"""Runs with an entrypoint, and `launch --replace`."""

import json
import re
import shutil
import time

import pytest
import yaml

from e2e.chaos_runs import causes
from e2e.cluster.shell import WORKSPACE, until
from e2e.runs import PROJECT, object_names
from tests.support.code_sources import fill, wheel
from tests.support.common import AS_PROGRAM, AWKWARD, CHECKOUT

STAMPED = """
import time
print(f"first line at {time.time()}")
import json, sys, ray

@ray.remote(resources={"nrl-trainer": 0.1})
def on_a_worker():
    import mark
    return mark.MARK

# Under one name in every run, so the last one's must have gone.
ray.remote(type("Leftover", (), {})).options(name="leftover", namespace="a", lifetime="detached", num_cpus=0).remote()
print("arguments", json.dumps(sys.argv[1:]), "mark", ray.get(on_a_worker.remote()))
"""
EXTRAS = """
import ray

def module_names():
    import extra, yaml
    return extra.NAME, yaml.NAME

for role in ("trainer", "rollout"):
    print(role, *ray.get(ray.remote(module_names).options(resources={f"nrl-{role}": 0.1}).remote()))
"""
LEAVES_THINGS_BEHIND = """
import json, os, shutil, subprocess, time, ray
from pathlib import Path

folder = Path(os.environ["NRL_RUN_DIRECTORY"])

def start_daemon(name):
    script = f"while :; do echo >> {folder}/beats-{name}; sleep 0.2; done"
    subprocess.Popen(["sh", "-c", script], start_new_session=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

def beats():
    return [(folder / f"beats-{name}").stat().st_size for name in ("head", "worker")]

if os.environ["NRL_ATTEMPT"] == "1":
    start_daemon("head")
    ray.get(ray.remote(start_daemon).options(resources={"nrl-trainer": 0.1}).remote("worker"))
    for name in ("evaluations.jsonl", "run.yaml"):
        (folder / name).write_text("mine")
    with open(os.environ["NRL_PROGRESS"], "a") as progress:
        for step, path in [(1, folder / "ck"), (2, Path(f"{folder}-ck")), (2, Path(f"{folder}-ck"))]:
            path.mkdir(exist_ok=True)
            print(json.dumps({"step": step, "checkpoint": str(path), "metrics": {"phase": "a"}}), file=progress)
    shutil.rmtree(path)
    time.sleep(2)
    os._exit(3)
before = beats()
time.sleep(2)
print("ended", before == beats(), "given", Path(os.environ["NRL_CHECKPOINT"]).name)
"""


@pytest.fixture
def program(new_chaos_run):
    def make(name, *command, **changes):
        return new_chaos_run(name, **AS_PROGRAM | {"entrypoint": list(command)} | changes)

    return make


@pytest.mark.slow
def test_replace_runs_new_code_on_the_same_pods_in_under_a_third_of_the_time(program, tmp_path):
    before = object_names()
    run = program("replace", "python", "stamped.py", *AWKWARD)

    def launch(mark, *flags):
        fill(tmp_path, {"stamped.py": STAMPED, "mark.py": f"MARK = {mark}"})
        started = time.time()
        run.nrl("launch", "-f", run.file, "--follow", *flags)
        log = run.directory.log(1).read_text()
        assert f"arguments {json.dumps(AWKWARD)} mark {mark}" in log
        return float(re.search(r"first line at (\S+)", log)[1]) - started, run.directory.path, set(run.pods())

    launches = [launch(1, "--keep-cluster"), launch(2, "--replace"), launch(3, "--replace")]
    (cold, *warm), directories, pods = zip(*launches, strict=True)
    print(f"To the first line: {cold:.1f} s cold, and {warm[0]:.1f} and {warm[1]:.1f} s with --replace")
    assert len(set(directories)) == 3
    assert pods[0] == pods[2]
    assert len(pods[0]) == 2
    assert all((directory / "run.yaml").exists() for directory in directories)
    assert sum(warm) / 2 < cold / 3
    assert len(run.objects("secrets")) == 1
    run.nrl("delete", run.name)
    until("all to go with the last run", lambda: object_names() <= before)


@pytest.mark.slow
def test_a_program_saves_on_an_eviction_and_is_retried_after_a_crash(program, tmp_path):
    shutil.copy(CHECKOUT / "examples/program/train.py", tmp_path)
    run = program("program", "python", "train.py", "150")
    run.nrl("launch", "-f", run.file)
    run.wait_for_step(3)
    assert "saves when it chooses" in run.nrl("checkpoint", run.name, code=1)
    run.evict(run.pod("trainer"))
    status = run.wait_for_training(attempt=2)
    assert status["attempts"][1]["resumedFrom"] == status["attempts"][0]["step"]
    run.destroy(run.pod("head"))
    run.wait_for_training(attempt=3)

    old_directory = run.directory
    run.nrl(
        "launch",
        "-f",
        run.file,
        "--replace",
        "--keep-cluster=20s",
        "--set=entrypoint[2]=oops",
        "--set=retries.application=1",
    )
    assert str(old_directory.metrics()[-1]["step"]) in json.loads(old_directory.reported_checkpoints.read_text()), (
        "it saved first"
    )
    status = run.wait_for_phase("Failed")
    assert causes(status) == ["Exception"] * 2
    assert "invalid literal" in status["message"]
    assert status["podUid"]
    assert len(run.pods()) == 2
    run.wait_until_pods_are_gone()


@pytest.mark.slow
def test_a_second_attempt_finds_the_programs_files_and_none_of_its_processes(program, tmp_path):
    fill(tmp_path, {"leaves.py": LEAVES_THINGS_BEHIND})
    run = program("leaves", "python", "leaves.py")
    run.nrl("launch", "-f", run.file, "--follow")
    assert causes(run.status) == ["Exception", None]
    assert "ended True given ck\n" in run.directory.log(2).read_text()
    assert [checkpoint["step"] for checkpoint in run.status["checkpoints"]] == [1]
    assert [(run.directory.path / name).read_text() for name in ("evaluations.jsonl", "run.yaml")] == ["mine"] * 2


@pytest.mark.slow
def test_nemo_rls_stand_in_is_tracked_through_its_time_outs(program, tmp_path):
    shutil.copy(CHECKOUT / "tests/support/nemo_stand_in.py", tmp_path)
    command = ["python", "nemo_stand_in.py", "--config", "recipe.yaml", "+stand_in.steps_a_slot=3"]
    no_retries = {"infrastructure": 0, "application": 0}
    run = program("nemo", *command, framework="nemo-rl", retries=no_retries, cluster={"trainer": {"replicas": 2}})
    run.nrl("launch", "-f", run.file, "--follow")
    status = run.status
    assert causes(status) == ["Yielded", "Yielded", None]
    assert [(checkpoint["step"], checkpoint["path"].rpartition("/")[2]) for checkpoint in status["checkpoints"]] == [
        (8, "step_8"),
        (6, "step_6"),
    ]
    progress = status["progress"]
    assert progress["step"] == 8
    assert progress["totalSteps"] == 8
    assert progress["curve"] == [step / 10 for step in range(1, 9)]
    assert progress["metrics"] == {"loss": -0.07, "reward": 0.8, "stepSeconds": 0.2, "tokensPerSecondPerGpu": 12.5}
    assert run.nrl("logs", run.name).count("Told of 2 nodes, and found 2") == 3
    assert "8 of 8" in run.nrl("status", run.name)


@pytest.mark.slow
def test_packages_and_forks_reach_every_role_in_an_image_without_nrl(program, tmp_path):
    """The image is made to lack nrl by a `sitecustomize` that takes it off the path."""
    wheel(WORKSPACE / PROJECT / "index", "extra", "1.0", "NAME = 'packaged'")
    hide = "import sys; sys.path[:] = [p for p in sys.path if not p.endswith(('/crds', '/trainer', '/operator'))]"
    fill(WORKSPACE / PROJECT / "bare", {"sitecustomize.py": hide})
    shutil.copytree(yaml.__path__[0], tmp_path / "fork/yaml")
    with (tmp_path / "fork/yaml/__init__.py").open("a") as file:
        file.write("\nNAME = 'forked'\n")
    fill(
        tmp_path, {"extras.py": EXTRAS + "import importlib.util; print('nrl is', importlib.util.find_spec('nrl_api'))"}
    )
    variables = {
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": f"/workspace/{PROJECT}/index",
        "PYTHONPATH": f"/workspace/{PROJECT}/bare",
    }
    run = program(
        "extras",
        "python",
        "extras.py",
        code={"packages": ["extra"], "libraries": ["fork"]},
        env=[{"name": name, "value": value} for name, value in variables.items()],
        cluster={"rollout": {"cpu": "100m"}},
    )
    run.nrl("launch", "-f", run.file, "--follow")
    assert "trainer packaged forked\nrollout packaged forked\nnrl is None" in run.directory.log(1).read_text()
    assert len(list(run.directory.code.glob("packages-*.tar.gz"))) == 1


@pytest.mark.slow
def test_a_broken_ray_is_diagnosed_at_once(program):
    no_ray = {"spec": {"containers": [{"name": "ray", "env": [{"name": "PATH", "value": "/usr/local/bin:/usr/bin"}]}]}}
    run = program("no-ray", "true", cluster={"head": {"podTemplate": no_ray}}).apply()
    status = run.wait_for_phase("Failed")
    assert causes(status) == ["BadSetup"]
    assert status["diagnosis"]["signature"] == "Broken Ray install"
    assert status["diagnosis"]["remedy"] in run.nrl("status", run.name)
