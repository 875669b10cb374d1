"""The examples of LoRA and of images, on tiny models."""

import json
import shutil

import pytest

from tests.support.example_launching import VOWELS, copy_example, launch, launch_output

pytestmark = pytest.mark.slow
SHORT = ("training.steps=3", "training.learningRate=0.02")
SHORT_RL = (*SHORT, *VOWELS, "rollout.maxNewTokens=8")


def assert_the_engine_followed(directory):
    rows = directory.metrics()
    assert len(rows) == 3
    for row in rows:
        assert row["gradNorm"] > 0
        assert row["logprobGap"] < 1e-4


def test_lora_in_bfloat16_resumes_exports_float32_and_has_its_checkpoints_evaluated(project, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    file = copy_example("lora.yaml", project, tmp_path / "project")
    output = tmp_path / "out"
    common = (
        *(*VOWELS, "model.dtype=bfloat16", "rollout.maxNewTokens=8", "training.batchSize=3"),
        *("data.train={path: sums.jsonl, subset: null}", "data.eval=[{name: sums, path: sums.jsonl, temperature: 1}]"),
    )
    assert launch(file, output, *common, "training.steps=1").metrics()[0]["learningRate"] == 1e-5
    trained = launch(file, output, *common, "training.steps=3", "training.learningRate=0.02")
    assert max(row["logprobGap"] for row in trained.metrics()) < 0.03
    assert AutoModelForCausalLM.from_pretrained(trained.model).dtype == torch.float32

    later = launch(file, tmp_path / "later", *common, "mode=evaluate", f"evaluation.run={output}")
    during, after = ({row["step"]: row["eval/sums/reward"] for row in run.evaluations()} for run in (trained, later))
    assert after[3] == during[3]
    assert after[3] != during[0]


def test_lora_trains_only_an_adapter_and_the_engine_follows_it(project, tmp_path):
    import torch
    from peft import PeftModel

    from nrl_api.storage import dcp_reader
    from tests.support.trainer import naive

    file = copy_example("lora.yaml", project, tmp_path / "project")
    base = tmp_path / "project/model"
    local = ("data.train.path=sums.jsonl", "data.train.subset=null", "training.batchSize=3")
    directory = launch(file, tmp_path / "out", *SHORT_RL, *local)
    assert_the_engine_followed(directory)

    before = naive.stored(base)
    after = naive.stored(directory.model)
    assert all(before[name].equal(after[name]) != name.endswith("_proj.weight") for name in before)
    saved = dcp_reader.list_weights((directory.checkpoints.folder(3) / ".metadata").read_bytes())
    assert {weight.name for weight in saved} == naive.stored(directory.model / "adapter").keys()
    config = json.loads((directory.model / "adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == "./model"
    assert config["r"] == 16
    models = PeftModel.from_pretrained(naive.load(base), directory.model / "adapter"), naive.load(directory.model)
    torch.testing.assert_close(*(naive.logits(model, [0, 5], [6, 7]) for model in models), rtol=0, atol=1e-4)


@pytest.fixture
def images(project, tmp_path):
    return copy_example("images", project, tmp_path / "images")


def test_sft_sees_the_images(images, tmp_path):
    from tests.support.trainer import vision_models

    file = images / "sft.yaml"
    model = f"model.name={vision_models.build(tmp_path, 'idefics3')}"
    settings = (model, *SHORT, "training.learningRate=0.002")
    losses = [row["loss"] for row in launch(file, tmp_path / "one", *settings).metrics()]
    assert losses[0] > losses[1] > losses[2]
    assert (
        vision_models.Stock(tmp_path / "one/model").prompt([vision_models.picture(0)]).count(vision_models.PLACEHOLDER)
    )

    shutil.copy(images / "blue-triangle.png", images / "red-circle.png")
    (other,) = launch(file, tmp_path / "other", *settings, "training.steps=1").metrics()
    assert other["loss"] != pytest.approx(losses[0], abs=1e-4)
    assert "spec.data" in launch_output(file, tmp_path / "one", *settings, "training.steps=4", code=1)


def test_grpo_samples_and_learns_from_the_same_images(images, tmp_path):
    from tests.support.trainer import vision_models

    model = vision_models.build(tmp_path, "qwen3_vl")
    assert_the_engine_followed(launch(images / "grpo.yaml", tmp_path / "out", f"model.name={model}", *SHORT_RL))
