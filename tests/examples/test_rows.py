"""The examples of a mixture and of chat settings, on a tiny model."""

import json

import pytest

from tests.support.common import CHAT_TEMPLATE, tiny_tokenizer
from tests.support.example_launching import VOWELS, copy_example, launch, samples, start

pytestmark = pytest.mark.slow


def test_a_mixture_has_its_shares_and_a_curve_for_each_source(project, tmp_path):
    local = ("data.mixture[0].path=sums.jsonl", "data.mixture[0].subset=null")
    vowels = "data.mixture[1].rewards[0].name=graders:vowels"
    sizes = ("training.steps=3", "training.batchSize=4", "algorithm.groupSize=4", "rollout.maxNewTokens=16")
    file = copy_example("mixture.yaml", project, tmp_path / "project")
    directory = launch(file, tmp_path / "out", "rollout.engine=transformers", *local, vowels, *sizes)
    assert len(directory.metrics()) == 3
    for row in directory.metrics():
        maths = row["source/maths/reward"]
        counting = row["source/counting/reward"]
        assert row["reward"] == pytest.approx((3 * maths + counting) / 4)
        assert (maths, counting) == pytest.approx((row["reward/math"], row["reward/graders:vowels"]))
        assert counting != maths


def test_chat_settings_shape_the_prompt_and_the_completion(project, tmp_path):
    file = copy_example("chat-settings.yaml", project, tmp_path / "project")
    template = CHAT_TEMPLATE + "{% if enable_thinking is false %}no thought.{% endif %}"
    tiny_tokenizer(template).save_pretrained(file.with_name("model"))
    rows = [json.loads(line) for line in start(file, "data", "-o", "json").communicate()[0].splitlines()]
    expected = "<s>s:Reply with the number alone.</s>u:I have 10 lamps. How many?</s>a:no thought.Answer:"
    assert rows[0]["prompt"] == expected

    # The run drops the same rows only if its prompts are the same.
    limit = rows[0]["length"]
    settings = (*VOWELS, f"data.maxPromptTokens={limit}", "training.steps=2", "rollout.maxNewTokens=24")
    directory = launch(file, tmp_path / "masked", *settings)
    assert f"{sum(row['length'] > limit for row in rows)} for prompt too long" in directory.log(1).read_text()
    completions = [sample["completion"] for sample in samples(directory)]
    assert all(completion.startswith("Answer:") and "." not in completion[:-1] for completion in completions)
    assert any(completion.endswith(".") for completion in completions)

    other = launch(file, tmp_path / "unmasked", *settings, "algorithm.maskCutOff=false")
    masked = directory.metrics()[0]
    unmasked = other.metrics()[0]
    assert 0 < masked["cutOffShare"] < 1
    assert masked["reward"] == unmasked["reward"]
    assert masked["gradNorm"] != pytest.approx(unmasked["gradNorm"], rel=1e-3)
