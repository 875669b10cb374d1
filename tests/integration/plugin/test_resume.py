"""A run that is killed, damaged or branched ends with the same bits as one that was left alone."""

import json
import random
import shutil
import time
from functools import cache

import pytest

from e2e.cluster.shell import until
from nrl_api.storage.run_directory import RunDirectory
from tests.support.common import Orders, flip_a_bit, outcome
from tests.support.plugin.launching import launch, start

ONE_RANK = ("checkpoints.keep=3", "checkpoints.best={metric: reward, mode: min}")
SETUPS = {
    "fsdp": ONE_RANK,
    "megatron": ("training.backend=megatron", "cluster.trainer.replicas=2", "training.parallelism.pipeline=2"),
    "fsdp-vllm": ("cluster.trainer.replicas=2", "rollout.engine=vllm", "model.dtype=bfloat16"),
    "megatron-vllm": ("training.backend=megatron", "rollout.engine=vllm", "model.dtype=bfloat16"),
}


@pytest.fixture(scope="module")
def folder(project, tmp_path_factory):
    return shutil.copytree(project, tmp_path_factory.mktemp("resume") / "project")


def with_saboteur(orders):
    variables = json.dumps([{"name": "ORDERS", "value": str(orders.folder)}])
    return "rewards[0].name=saboteur:reward", f"env={variables}"


@pytest.fixture(scope="module")
def unsabotaged(folder):
    orders = Orders(folder / "no orders")
    orders.hurry()
    return with_saboteur(orders)


@pytest.fixture(scope="module")
def undisturbed(folder, unsabotaged, tmp_path_factory):
    @cache
    def train(setup):
        launch(folder, output := tmp_path_factory.mktemp(setup), *unsabotaged, *SETUPS[setup])
        return RunDirectory(output)

    return train


@pytest.mark.slow
@pytest.mark.parametrize("setup", SETUPS)
def test_killed_at_random_moments(folder, undisturbed, tmp_path, setup):
    """With a save in every step, some kills fall into one."""
    directory = RunDirectory(tmp_path / "run")
    orders = Orders(tmp_path / "orders")
    chance = random.Random(setup)
    settings = (*with_saboteur(orders), *SETUPS[setup], "checkpoints.everySteps=1")
    for step in (3, 7):
        process = start(folder, directory.path, *settings)
        until(f"step {step}", lambda step=step: len(directory.metrics()) >= step, 300, every=0.005)
        time.sleep(chance.uniform(0, 0.1))
        process.kill()
        process.communicate()
    orders.hurry()
    assert "Resuming from the checkpoint of step" in launch(folder, directory.path, *settings)
    assert outcome(directory) == outcome(undisturbed(setup))


@pytest.mark.slow
def test_the_best_checkpoint_stays_beside_the_newest(undisturbed):
    directory = undisturbed("fsdp")
    worst = min((row for row in directory.metrics() if row["step"] % 2 == 0), key=lambda row: row["reward"])
    assert [checkpoint.step for checkpoint in directory.checkpoints.complete()] == [12, 10, 8, worst["step"]]


@pytest.mark.slow
def test_damaged_checkpoints_are_passed_over(folder, unsabotaged, undisturbed, tmp_path):
    baseline = undisturbed("fsdp")
    directory = RunDirectory(shutil.copytree(baseline.path, tmp_path / "run"))
    shutil.rmtree(directory.model)
    flip_a_bit(directory.checkpoints.folder(12))
    (directory.checkpoints.folder(10) / ".metadata").unlink()
    log = launch(folder, directory.path, *unsabotaged, *ONE_RANK)
    assert (
        "step 12 (__0_0.distcp does not match its checksum), step 10 (.metadata is missing), and went back to step 8"
        in log
    )
    assert outcome(directory) == outcome(baseline)
    assert [checkpoint.step for checkpoint in directory.checkpoints.complete()][:3] == [12, 10, 8]


@pytest.mark.slow
def test_another_run_goes_on_with_the_full_state(folder, unsabotaged, undisturbed, tmp_path):
    baseline = undisturbed("fsdp")
    directory = RunDirectory(tmp_path)
    source = baseline.checkpoints.folder(8)
    by_time = ("checkpoints={everySteps: 99, everyMinutes: 0.00001, keep: 9, background: false}",)
    launch(folder, tmp_path, *unsabotaged, *by_time, "metadata.name=heir", f"resumeFrom.path={source}")
    assert outcome(directory) == outcome(baseline)
    assert [checkpoint.step for checkpoint in directory.checkpoints.complete()] == [12, 11, 10, 9, 8]
    assert directory.record().history[0].source == str(source)


@pytest.mark.slow
def test_another_run_begins_with_the_weights_alone(folder, unsabotaged, undisturbed, tmp_path):
    baseline = undisturbed("fsdp")
    directory = RunDirectory(tmp_path / "run")
    other_prompt = (*unsabotaged, "data.systemPrompt=hi")
    source = [f"--from={baseline.path}"]
    assert "set spec.resumeFrom.state: weights" in launch(folder, directory.path, *other_prompt, flags=source, code=1)
    changes = ("resumeFrom.state=weights", "training.steps=2", "training.learningRate=0")
    log = launch(folder, directory.path, *other_prompt, *changes, flags=source)
    assert "Changed from tiny: spec.training.learningRate: 0.003 -> 0" in log
    assert directory.record().history[0].changes["spec.data.systemPrompt"] == (None, "hi")
    rows, weights = outcome(directory)
    assert [row[0] for row in rows] == [1, 2]
    assert weights == outcome(baseline)[1]


@pytest.mark.slow
def test_a_source_that_is_missing_damaged_or_of_another_model_is_refused(folder, unsabotaged, undisturbed, tmp_path):
    source = RunDirectory(shutil.copytree(undisturbed("fsdp").path, tmp_path / "source")).checkpoints

    def refusal(step, *settings):
        return launch(
            folder, tmp_path / "run", *unsabotaged, f"resumeFrom.path={source.folder(step)}", *settings, code=1
        )

    assert "that run has the steps 12, 10, 8" in refusal(9)
    flip_a_bit(source.folder(10))
    assert "is damaged: __0_0.distcp does not match its checksum" in refusal(10)
    other = shutil.copytree(folder / "model", tmp_path / "other")
    (other / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert "the files of spec.model changed since" in refusal(8, f"model.name={other}", "resumeFrom.state=weights")
