"""`launch --local`, with real Ray processes and a tiny model."""

import gzip
import json
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from e2e.cluster.shell import until
from kubectl_nrl.launch import resume_from
from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.metrics import definitions
from tests.support.plugin.launching import STEPS, launch, start


@pytest.fixture(scope="module")
def folder(project, tmp_path_factory):
    """With files that would hide a library from any process that had this folder on its path."""
    folder = shutil.copytree(project, tmp_path_factory.mktemp("local") / "my project")
    for name in ("torch", "safetensors", "transformers"):
        (folder / f"{name}.py").write_text("raise SystemExit('hidden by a file of the user')")
    return folder


def curves(output):
    return [[row[name] for name in ("step", "reward", "loss", "gradNorm")] for row in RunDirectory(output).metrics()]


def weights(path):
    return AutoModelForCausalLM.from_pretrained(path / "model").state_dict()


@pytest.fixture(scope="module")
def finished(folder, tmp_path_factory):
    output = tmp_path_factory.mktemp("finished")
    launch(folder, output, "training.traceSteps=[2]")
    return output


def test_it_says_where_the_time_goes_and_traces_the_chosen_step(finished):
    directory = RunDirectory(finished)
    rows = directory.metrics()
    parts = [sum(row[f"{name}Seconds"] for name in ("sync", "generate", "score", "learn")) for row in rows]
    assert parts == pytest.approx([row["stepSeconds"] for row in rows])
    assert rows[0]["saveSeconds"] == 0 < rows[2]["saveSeconds"]  # The first save follows step 2.
    assert rows[1]["idleSeconds"] > 10 * min(row["idleSeconds"] for row in rows)  # Its traces were written.
    assert list((finished / "traces").iterdir()) == [directory.traces(2)]
    for name, operation in (("rank-0", "_FusedLogprobs"), ("engine", "aten::multinomial")):
        events = json.loads(gzip.decompress((directory.traces(2) / f"{name}.json.gz").read_bytes()))["traceEvents"]
        assert operation in {event.get("name") for event in events}


def test_it_learns_and_writes_the_run_directory(finished, project):
    directory = RunDirectory(finished)
    rewards = [row["reward"] for row in directory.metrics()]
    assert sum(rewards[-3:]) > 2 * sum(rewards[:3])
    assert max(row["logprobGap"] for row in directory.metrics()) < 1e-4
    best = max(range(12, 0, -2), key=lambda step: rewards[step - 1])
    assert {checkpoint.step for checkpoint in directory.checkpoints.complete()} == {12, 10, best}
    assert resume_from.on_this_machine(f"{finished}@best") == str(directory.checkpoints.folder(best))
    assert directory.record().spec["training"]["maxGradNorm"] == 1
    for name in directory.metrics()[0].keys() - {"step"}:
        definitions.require_known(name, TrainingSpec.model_validate(directory.record().spec))
    assert f"Step {STEPS}/{STEPS}" in directory.log(1).read_text()
    assert len(list((finished / "samples").iterdir())) == STEPS

    assert AutoTokenizer.from_pretrained(finished / "model").chat_template
    before = weights(project)
    after = weights(finished)
    assert all(0 < (after[name] - before[name]).abs().max() < 0.1 for name in before)


@pytest.mark.slow
def test_a_run_that_is_stopped_and_then_killed_ends_as_if_undisturbed(folder, finished, tmp_path):
    directory = RunDirectory(tmp_path)
    slowly = "env=[{name: SECONDS_A_STEP, value: '0.5'}]"
    process = start(folder, tmp_path, slowly, "checkpoints.everySteps=100")
    until("a step", directory.metrics)
    assert "another launch is training" in launch(folder, tmp_path, code=1)
    process.send_signal(signal.SIGINT)
    assert "the same command resumes" in process.communicate()[1]
    stopped_at = len(directory.metrics())
    assert [checkpoint.step for checkpoint in directory.checkpoints.complete()] == [stopped_at]

    process = start(folder, tmp_path, slowly, "checkpoints.everySteps=100")
    until("steps that no checkpoint holds", lambda: len(directory.metrics()) > stopped_at, every=0.05)
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.communicate()
    _, alive = psutil.wait_procs(children, timeout=20)
    assert [child.cmdline() for child in alive if child.status() != "zombie"] == []

    assert f"Resuming from the checkpoint of step {stopped_at}" in launch(folder, tmp_path)
    assert curves(tmp_path) == curves(finished)
    torch.testing.assert_close(weights(tmp_path), weights(finished), rtol=0, atol=0)
    assert directory.next_attempt() == 4
    history = directory.record().history
    assert [(entry.attempt, entry.step) for entry in history] == [(1, 0), (2, stopped_at), (3, stopped_at)]
    assert history[1].changes == {}
    assert history[2].changes["spec.checkpoints.everySteps"] == (100, 2)


@pytest.mark.slow
def test_two_ranks_and_two_engines_of_their_own_go_on_from_the_checkpoint_of_one(folder, finished, tmp_path):
    output = shutil.copytree(finished, tmp_path / "run")
    for newer in ("model", "checkpoints/step-12"):
        shutil.rmtree(output / newer)
    launch(folder, output, "cluster.trainer.replicas=2", "cluster.rollout.replicas=2", "training.maxTokensPerDevice=40")
    torch.testing.assert_close(curves(output), curves(finished), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_generation_runs_ahead_by_no_more_than_allowed_also_after_a_resume(folder, finished, tmp_path):
    output = shutil.copytree(finished, tmp_path / "run")
    overlap = ("rollout.maxStaleness=3", "rollout.weightSync.everySteps=2", "cluster.rollout.replicas=1")
    slowly = "env=[{name: SECONDS_A_STEP, value: '1.5'}]"  # So that the engine keeps up with the trainer.
    launch(folder, output, "training.steps=19", "training.backend=megatron", slowly, *overlap)
    rows = RunDirectory(output).metrics()[STEPS:]
    assert [row["staleness"] for row in rows] == [0, 1, 2, 1, 2, 1, 2], "a sync in every second step"
    assert rows[0]["logprobGap"] < 1e-5 < rows[1]["logprobGap"]


@pytest.mark.slow
def test_a_finished_run_is_left_alone_and_a_changed_one_is_refused(folder, finished):
    def files():
        kept = (path for path in finished.rglob("*") if path.is_file() and path.parent.name != "cache")
        return {path: path.read_bytes() for path in kept if not path.is_relative_to(finished / "logs")}

    before = files()
    assert "Loading the model" not in launch(folder, finished)
    assert "spec.data changed since" in launch(folder, finished, "data.systemPrompt=hi", code=1)
    assert "belongs to the run tiny" in launch(folder, finished, "metadata.name=other", code=1)
    assert files() == before


@pytest.mark.slow
def test_a_failing_reward_fails_the_run_with_its_error(folder, tmp_path):
    error = launch(folder, tmp_path, "rewards[0].name=graders:broken", "env=[{name: REASON, value: why}]", code=1)
    summary = "the reward graders:broken failed on 12 of 12 completions"
    assert error == f"error: {summary}: RuntimeError: the grader is down: why\n"
    assert 'graders.py", line' in Path(tmp_path, "logs/attempt-1.log").read_text()
