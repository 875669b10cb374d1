"""The examples of SFT and DPO with their real model, on public instructions and preferences."""

import json

import pytest

from tests.support.common import SHARED_DATA, write_rows
from tests.support.example_launching import copy_example, launch

SOURCE = SHARED_DATA / "preferences/instruction-data-with-preference.json"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not SOURCE.is_file(), reason="needs the data in ../shared/data")]
REAL = ("model.name=HuggingFaceTB/SmolLM2-135M-Instruct", "model.dtype=auto", "data.systemPrompt=Be helpful.")
SPLIT = ("data.train.path=train.jsonl", "data.eval=[{path: test.jsonl}]", "training.batchSize=8")


def before_and_after(name, metric, project, folder, *settings):
    file = copy_example(f"algorithms/{name}.yaml", project, folder / "project")
    rows = json.loads(SOURCE.read_text())
    write_rows(file.with_name("train.jsonl"), rows[:96])
    write_rows(file.with_name("test.jsonl"), rows[-64:])
    directory = launch(file, folder / "run", *REAL, *SPLIT, *settings, HF_HUB_OFFLINE="0")
    before, after = (row[f"eval/test/{metric}"] for row in directory.evaluations())
    print(f"{name}: the held-out {metric} went from {before:.2f} to {after:.2f} in {len(directory.metrics())} steps")
    return before, after


def test_sft_lowers_the_held_out_loss(project, tmp_path):
    before, after = before_and_after("sft", "loss", project, tmp_path)
    assert after < 0.9 * before


def test_dpo_raises_the_held_out_accuracy(project, tmp_path):
    """It runs in float32 everywhere, since rounding to bfloat16 hides most of so short a run's change of weights."""
    before, after = before_and_after("dpo", "accuracy", project, tmp_path, "training.steps=12", "model.dtype=float32")
    assert before == pytest.approx(0.5, abs=0.1)
    assert after > 0.7
