"""Distillation from tiny teachers that differ from the policy in size and in what they say."""

import json
import shutil
from statistics import fmean

import pytest

from tests.support.common import tiny_model, write_rows
from tests.support.example_launching import copy_example, launch
from tests.support.trainer import in_process
from tests.support.trainer.checking import refused
from tests.support.trainer.in_process import bits, column
from tests.support.trainer.taught_models import taught_model

pytestmark = pytest.mark.slow
EXAMPLE = "algorithms/distill.yaml"
PROMPTS = [f"{number}+{number}?" for number in range(4)]
LARGER = {"hidden_size": 96, "num_attention_heads": 3, "num_hidden_layers": 3, "vocab_size": 64}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distillation")
    tiny_model(folder / "model")
    for name, replies in {"polite": ["yes", "sure"], "rude": ["no", "go"]}.items():
        taught_model(folder / name, [(prompt, reply) for prompt in PROMPTS for reply in replies], **LARGER)
    write_rows(folder / "rows.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    return folder


def teacher(name):
    return {"name": name, "model": name, "engine": "transformers", "dtype": "float32"}


def small(algorithm=None, **changes):
    defaults = {
        "model": {"name": "model"},
        "algorithm": {"teacher": "polite"} | (algorithm or {}),
        "auxiliaryModels": [teacher("polite")],
        "data": {"train": {"path": "rows.jsonl"}, "maxPromptTokens": 16},
        "training": {"steps": 30, "learningRate": 0.003},
        "rollout": {"maxNewTokens": 6},
    }
    return in_process.example(EXAMPLE, **defaults | changes)


@pytest.mark.parametrize("top_k", [None, 8], ids=["sampled", "top-k"])
def test_each_form_cuts_the_divergence_by_over_half(folder, tmp_path, top_k):
    """A random policy seldom samples the teacher's tokens, so the sampled form needs many more completions."""
    training = {"steps": 20 if top_k else 100, "batchSize": 4, "learningRate": 0.003}
    document = small({"teacherTopK": top_k, "groupSize": 4 if top_k else 8}, training=training)
    directory = in_process.train(document, tmp_path, folder)
    divergences = column(directory, "teacherKl")
    print(f"teacherKl went from {fmean(divergences[:3]):.2f} to {fmean(divergences[-3:]):.2f}")
    assert fmean(divergences[-3:]) < fmean(divergences[:3]) / 2
    assert "reward" not in directory.metrics()[0]


def test_each_source_learns_from_its_own_teacher(folder, tmp_path):
    for name, prompt in {"first": PROMPTS[0], "second": PROMPTS[1]}.items():
        write_rows(folder / f"{name}.jsonl", [{"prompt": prompt}])
    mixture = [{"name": "first", "path": "first.jsonl"}, {"name": "second", "path": "second.jsonl", "teacher": "rude"}]
    document = small(
        {"teacherTopK": 4},
        auxiliaryModels=[teacher("polite"), teacher("rude")],
        data={"train": None, "mixture": mixture, "maxPromptTokens": 16},
        training={"steps": 50, "batchSize": 8, "learningRate": 0.003},
    )
    directory = in_process.train(document, tmp_path, folder)
    replies = {"first": ("yes", "sure"), "second": ("no", "go")}
    last_samples = [row for step in range(41, 51) for row in step_samples(directory, step)]
    for source, expected in replies.items():
        assert fmean(row["completion"] in expected for row in last_samples if row["source"] == source) > 0.5
        assert column(directory, f"source/{source}/teacherKl")[-1] < column(directory, f"source/{source}/teacherKl")[0]


def step_samples(directory, step):
    return [json.loads(line) for line in (directory.path / f"samples/step-{step}.jsonl").read_text().splitlines()]


def test_with_rewards_it_is_grpo_too_and_resumes_to_the_same_bits(folder, tmp_path):
    training = {"steps": 4, "batchSize": 2, "learningRate": 0.003}
    document = small({"teacherWeight": 0.1}, rewards=[{"name": "regex", "pattern": "[a-f]"}], training=training)
    uninterrupted = in_process.train(document, tmp_path / "uninterrupted", folder)
    in_process.train(document, tmp_path / "resumed", folder, stop_after=2)
    assert bits(in_process.train(document, tmp_path / "resumed", folder)) == bits(uninterrupted)
    assert min(column(uninterrupted, "rewardStd")) > 0
    assert uninterrupted.record().spec["algorithm"]["groupSize"] == 8


def test_the_preflight_refuses_a_teacher_that_cannot_read_the_policys_tokens(folder, tmp_path):
    def problem(teacher_folder, **fields):
        models = [teacher("polite") | {"model": str(teacher_folder)} | fields]
        changes = {"algorithm": {"name": "distill", "teacher": "polite"}, "auxiliaryModels": models, "rewards": None}
        return refused(model={"name": str(folder / "rude")}, data={"maxPromptTokens": 64}, **changes).message

    renamed = shutil.copytree(folder / "polite", tmp_path / "renamed")
    file = renamed / "tokenizer.json"
    file.write_text(file.read_text().replace('"q":', '"Q":'))
    assert "1 tokens differ, such as 'q', which is 19 for the policy and unknown for the teacher" in problem(renamed)
    assert "embeddings for 44 tokens, and the policy may sample any of 64" in problem(folder / "model")
    assert "it reads up to 20 tokens" in problem(folder / "polite", maxPromptTokens=20)


def test_a_teacher_on_vllm_gives_the_run_of_one_on_transformers(folder, tmp_path):
    training = {"steps": 3, "batchSize": 4, "learningRate": 0.003}
    expected = in_process.train(small({"teacherTopK": 32}, training=training), tmp_path / "transformers", folder)
    file = copy_example(EXAMPLE, folder, tmp_path / "example")
    settings = (
        "algorithm.teacherTopK=32",
        "auxiliaryModels=[{name: larger, model: ./polite, dtype: float32}]",
        "data={train: {path: rows.jsonl}, maxPromptTokens: 16}",
        "training={steps: 3, batchSize: 4, learningRate: 0.003}",
        "rollout={engine: transformers, maxNewTokens: 6}",
    )
    directory = launch(file, tmp_path / "vllm", *settings)
    for name in ("teacherKl", "loss", "gradNorm"):
        assert column(directory, name) == pytest.approx(column(expected, name), rel=1e-3)
