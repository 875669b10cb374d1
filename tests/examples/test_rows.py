"""The examples of a mixture and of chat settings, on a tiny model."""

import json
import os
import shutil
import subprocess

import pytest

from nrl_api.run_directory import RunDirectory
from tests.support import CHAT_TEMPLATE, CHECKOUT, PLUGIN, tiny_tokenizer

pytestmark = pytest.mark.slow
TINY = ("model.name=./model", "model.dtype=float32", "rollout.engine=transformers", "cluster.trainer.gpus=0")


@pytest.fixture
def folder(project, tmp_path):
    return shutil.copytree(project, tmp_path / "project")


def plugin(folder, example, settings, *arguments):
    file = shutil.copy(CHECKOUT / "examples" / example, folder)
    command = [PLUGIN, *arguments, "-f", file, *(f"--set={each}" for each in (*TINY, *settings))]
    done = subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def launch(folder, example, output, *settings):
    plugin(folder, example, settings, "launch", "--local", "--output", folder / output)
    lines = [line for file in (folder / output / "samples").iterdir() for line in file.read_text().splitlines()]
    return RunDirectory(folder / output), [json.loads(line) for line in lines]


def test_a_mixture_has_its_shares_and_a_curve_for_each_source(folder):
    local = ("data.mixture[0].path=sums.jsonl", "data.mixture[0].subset=null")
    vowels = "data.mixture[1].rewards[0].name=graders:vowels"
    sizes = ("training.steps=3", "training.batchSize=4", "algorithm.groupSize=4", "rollout.maxNewTokens=16")
    directory, _ = launch(folder, "mixture.yaml", "out", *local, vowels, *sizes)
    assert len(directory.metrics()) == 3
    for row in directory.metrics():
        maths, counting = row["source/maths/reward"], row["source/counting/reward"]
        assert row["reward"] == pytest.approx((3 * maths + counting) / 4)
        assert (maths, counting) == pytest.approx((row["reward/math"], row["reward/graders:vowels"]))
        assert counting != maths


def test_chat_settings_shape_the_prompt_and_the_reply(folder):
    tiny_tokenizer(CHAT_TEMPLATE + "{% if enable_thinking is false %}no thought.{% endif %}").save_pretrained(
        folder / "model"
    )
    example, vowels = "chat-settings.yaml", "rewards[0].name=graders:vowels"
    rows = [json.loads(line) for line in plugin(folder, example, [], "data", "-o", "json").splitlines()]
    expected = "<s>s:Reply with the number alone.</s>u:I have 10 lamps. How many?</s>a:no thought.Answer:"
    assert rows[0]["prompt"] == expected

    # The run drops the same rows only if its prompts are the same.
    limit = rows[0]["length"]
    settings = (vowels, f"data.maxPromptTokens={limit}", "training.steps=2", "rollout.maxNewTokens=24")
    directory, samples = launch(folder, example, "masked", *settings)
    assert f"{sum(row['length'] > limit for row in rows)} for prompt too long" in directory.log(1).read_text()
    replies = [sample["completion"] for sample in samples]
    assert all(reply.startswith("Answer:") and "." not in reply[:-1] for reply in replies)
    assert any(reply.endswith(".") for reply in replies)

    other, _ = launch(folder, example, "unmasked", *settings, "algorithm.maskCutOff=false")
    masked, unmasked = directory.metrics()[0], other.metrics()[0]
    assert 0 < masked["cutOffShare"] < 1
    assert masked["reward"] == unmasked["reward"]
    assert masked["gradNorm"] != pytest.approx(unmasked["gradNorm"], rel=1e-3)
