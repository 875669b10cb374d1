"""Run directories, a checkpoint and buffers that the release 3d82e8c wrote must open, whole, in every later release.

`v1/train` and `v1/generate` came from that release's `kubectl nrl launch --local`, with the manifests in `v1/project`.
Never write them again. A new version of a format gets a folder beside `v1`.
"""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.buffers.opening import open_buffer
from tests.support.example_launching import launch_output


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).with_name("v1"), tmp_path / "v1")


def read_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_a_run_directory_has_its_record_metrics_and_checkpoint(stored):
    directory = RunDirectory(stored / "train")
    assert directory.record().spec["workflow"]["name"] == "agent:two_turns"
    assert [row["reward"] for row in directory.metrics()] == [0.59375, 0.4375]
    assert [row["step"] for row in directory.evaluations()] == [0, 2]
    assert directory.exported_step() == 2
    (checkpoint,) = directory.checkpoints.complete()
    assert (checkpoint.step, checkpoint.manifest.cursor, checkpoint.manifest.updates) == (2, 4, 2)
    assert checkpoint.damaged_files(checkpoint.manifest.files) == []


@pytest.mark.parametrize("name", ["train", "generate"])
def test_a_buffer_has_every_episode(stored, name):
    spec = TrainingSpec.model_validate(yaml.safe_load((stored / f"project/{name}.yaml").read_text())["spec"])
    directory = RunDirectory(stored / name)
    groups = open_buffer(spec, directory, name, None).take(0, 4)
    for row, step_groups in zip(directory.metrics(), (groups[:2], groups[2:]), strict=True):
        episodes = [episode for group in step_groups for episode in group.episodes]
        assert sum(episode.reward for episode in episodes) / 4 == row["reward"]
        assert sum(episode.num_loss_tokens for episode in episodes) / 4 == row["replyTokens"]
        assert sum(episode.truncated for episode in episodes) / 4 == row["cutOffShare"]
        assert sum(len(sample) for episode in episodes for sample in episode.samples) == row["tokens"]


def test_a_run_resumes_with_the_weights_that_it_saved(stored):
    """With a learning rate of 0, the new export must equal the release's. One rank reads what two wrote."""
    exported_weights = (stored / "train/model/model.safetensors").read_bytes()
    rows = read_lines(stored / "train/metrics.jsonl")
    settings = ("training.steps=3", "training.learningRate=0", "cluster.trainer.replicas=1")
    output = launch_output(stored / "project/train.yaml", stored / "train", *settings)
    assert "Resuming from the checkpoint of step 2" in output
    directory = RunDirectory(stored / "train")
    assert directory.exported_step() == 3
    assert directory.metrics()[:2] == rows
    assert directory.metrics()[2]["rows"] == 6
    assert (directory.model / "model.safetensors").read_bytes() == exported_weights
