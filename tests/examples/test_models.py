"""The examples of LoRA and of images, on tiny models."""

import json
import os
import shutil
import subprocess

import pytest

from nrl_api.run_directory import RunDirectory
from tests.support import CHECKOUT, PLUGIN

pytestmark = pytest.mark.slow
TINY = ("model.dtype=float32", "cluster.trainer.gpus=0", "training.steps=3", "training.learningRate=0.02")
REPLIES = ("rollout.engine=transformers", "rollout.maxNewTokens=8", "rewards[0].name=graders:vowels")


def launch(file, model, output, *settings):
    settings = (f"--set={each}" for each in (f"model.name={model}", *TINY, *settings))
    command = [PLUGIN, "launch", "-f", file, "--local", "--output", output, *settings]
    return subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)


def finished(file, model, output, *settings):
    done = launch(file, model, output, *settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return RunDirectory(output)


def assert_the_engine_followed(directory):
    assert [(row["gradNorm"] > 0, row["logprobGap"] < 1e-4) for row in directory.metrics()] == [(True, True)] * 3


def test_lora_trains_only_an_adapter_and_the_engine_follows_it(project, tmp_path):
    import torch
    from peft import PeftModel

    from kubectl_nrl import torch_files
    from tests.trainer import naive

    folder = shutil.copytree(project, tmp_path / "project")
    file, base = shutil.copy(CHECKOUT / "examples/lora.yaml", folder), folder / "model"
    local = ("data.train.path=sums.jsonl", "data.train.subset=null", "training.batchSize=3")
    directory = finished(file, base, tmp_path / "out", *REPLIES, *local)
    assert_the_engine_followed(directory)

    before, after = naive.stored(base), naive.stored(directory.model)
    assert all(before[name].equal(after[name]) != name.endswith("_proj.weight") for name in before)
    saved = torch_files.weights((directory.checkpoints.folder(3) / ".metadata").read_bytes())
    assert {each.name for each in saved} == naive.stored(directory.model / "adapter").keys()
    config = json.loads((directory.model / "adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["r"]) == (str(base), 16)
    models = PeftModel.from_pretrained(naive.load(base), directory.model / "adapter"), naive.load(directory.model)
    torch.testing.assert_close(*(naive.logits(each, [0, 5], [6, 7]) for each in models), rtol=0, atol=1e-4)


@pytest.fixture
def images(project, tmp_path):
    folder = shutil.copytree(CHECKOUT / "examples/images", tmp_path / "images")
    shutil.copy(project / "graders.py", folder)
    return folder


def test_sft_sees_the_images(images, tmp_path):
    from tests.trainer import vision_models

    file, model = images / "sft.yaml", vision_models.build(tmp_path, "idefics3")
    losses = [row["loss"] for row in finished(file, model, tmp_path / "one", "training.learningRate=0.002").metrics()]
    assert losses[0] > losses[1] > losses[2]
    assert (
        vision_models.Stock(tmp_path / "one/model").prompt([vision_models.picture(0)]).count(vision_models.PLACEHOLDER)
    )

    shutil.copy(images / "blue-triangle.png", images / "red-circle.png")
    (other,) = finished(file, model, tmp_path / "other", "training.steps=1").metrics()
    assert other["loss"] != pytest.approx(losses[0], abs=1e-4)
    resumed = launch(file, model, tmp_path / "one", "training.steps=4")
    assert resumed.returncode
    assert "spec.data" in resumed.stdout + resumed.stderr


def test_grpo_samples_and_learns_from_the_same_images(images, tmp_path):
    from tests.trainer import vision_models

    model = vision_models.build(tmp_path, "qwen3_vl")
    assert_the_engine_followed(finished(images / "grpo.yaml", model, tmp_path / "out", *REPLIES))
