"""A tiny reward model learns that vowels are preferred, and then teaches that to a policy."""

import json
import random
import shutil
from statistics import fmean

import pandas
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_operator.manifests.merge import merge
from nrl_trainer.checkpointing import from_run
from nrl_trainer.code_snapshot import CodeSnapshot
from tests.support.common import SHARED_DATA, tiny_model, write_rows
from tests.support.example_launching import copy_example, launch
from tests.support.trainer import in_process
from tests.support.trainer.checking import refused
from tests.support.trainer.in_process import bits, column

pytestmark = pytest.mark.slow
PROMPTS = [f"{number}+{number}?" for number in range(4)]
VOWELS = "aeiou"
PREFERENCES = SHARED_DATA / "preferences/instruction-data-with-preference.json"


def pairs(count, seed):
    """Each side has 2 to 6 letters, and the chosen one has the higher share of vowels."""
    generator = random.Random(seed)
    rows = []
    while len(rows) < count:
        sides = ["".join(generator.choices(VOWELS * 2 + "bcdfghklmnprst", k=generator.randint(2, 6))) for _ in range(2)]
        rejected, chosen = sorted(sides, key=vowel_share)
        if vowel_share(chosen) > vowel_share(rejected):
            rows.append({"prompt": generator.choice(PROMPTS), "chosen": chosen, "rejected": rejected})
    return rows


def vowel_share(text):
    return sum(letter in VOWELS for letter in text) / max(1, len(text))


def learning(steps=40):
    return in_process.example(
        "algorithms/reward-model.yaml",
        model={"name": "model"},
        data={
            "train": {"path": "pairs.jsonl"},
            "eval": [{"name": "held-out", "path": "held-out.jsonl"}],
            "maxTokens": 64,
        },
        training={"steps": steps, "learningRate": 0.001},
    )


def served(folder, **fields):
    return {"name": "preferences", "model": str(folder), "engine": "transformers", "dtype": "float32"} | fields


def using(reward_model, steps):
    return in_process.example(
        "rlhf.yaml",
        model={"name": "model"},
        auxiliaryModels=[served(reward_model)],
        data={"train": {"path": "rows.jsonl"}, "maxPromptTokens": 16},
        training={"steps": steps, "batchSize": 4, "learningRate": 0.003},
        rollout={"maxNewTokens": 6},
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reward-models")
    tiny_model(folder / "model")
    write_rows(folder / "pairs.jsonl", pairs(640, seed=0))
    write_rows(folder / "held-out.jsonl", pairs(64, seed=1))
    write_rows(folder / "rows.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    return folder


@pytest.fixture(scope="module")
def trained(folder):
    return in_process.train(learning(), folder / "trained", folder)


@pytest.fixture(scope="module")
def score(trained):
    """Scores a reply as the docs do."""
    model = AutoModelForSequenceClassification.from_pretrained(trained.model)
    tokenizer = AutoTokenizer.from_pretrained(trained.model)

    @torch.no_grad()
    def score(prompt, reply):
        conversation = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        inputs = tokenizer.apply_chat_template(conversation, return_dict=True, return_tensors="pt")
        return model(**inputs).logits.item()

    return score


def step_samples(directory, step):
    return [json.loads(line) for line in (directory.path / f"samples/step-{step}.jsonl").read_text().splitlines()]


def test_it_beats_chance_on_held_out_pairs_and_its_export_gives_the_same_scores(trained, score):
    before, *_, after = trained.evaluations()
    assert before["eval/held-out/accuracy"] == 0.5
    assert after["eval/held-out/accuracy"] > 0.8
    margins = [score(row["prompt"], row["chosen"]) - score(row["prompt"], row["rejected"]) for row in pairs(64, seed=1)]
    assert after["eval/held-out/margin"] == pytest.approx(fmean(margins), rel=1e-4)


def test_its_training_resumes_to_the_same_bits(folder, tmp_path):
    uninterrupted = in_process.train(learning(steps=4), tmp_path / "uninterrupted", folder)
    in_process.train(learning(steps=4), tmp_path / "resumed", folder, stop_after=2)
    assert bits(in_process.train(learning(steps=4), tmp_path / "resumed", folder)) == bits(uninterrupted)


def test_it_drives_grpo_towards_what_the_pairs_prefer(folder, trained, score, tmp_path):
    directory = in_process.train(using(trained.model, steps=16), tmp_path, folder)
    first, last = ([row for step in steps for row in step_samples(directory, step)] for steps in ((1, 2), (15, 16)))
    assert fmean(vowel_share(row["completion"]) for row in first) < 0.3
    assert fmean(vowel_share(row["completion"]) for row in last) > 0.6
    assert not any(column(directory, "rewardErrors"))
    for row in last:
        if "<" not in row["completion"]:  # A special token is read as plain text, unlike here.
            assert row["reward"] == pytest.approx(score(row["prompt"], row["completion"]), abs=1e-4)


def test_the_preflight_refuses_what_is_no_reward_model(folder, trained, tmp_path):
    def problem(model, *further_rewards):
        rewards = [{"name": "reward-model"}, *further_rewards]
        changes = {"auxiliaryModels": [model], "rewards": rewards, "data": {"maxPromptTokens": 64}}
        return refused(model={"name": str(folder / "model")}, **changes).message

    assert "is no sequence classifier with one label" in problem(served(folder / "model"))
    assert "temperature: a reward model generates nothing" in problem(served(trained.model, temperature=1))
    assert "writes no verdict for a judge" in problem(served(trained.model), {"name": "judge", "prompt": "{reply}"})
    headless = shutil.copytree(trained.model, tmp_path / "headless")
    shutil.copy(folder / "model/model.safetensors", headless)
    assert "its files lack score.weight" in problem(served(headless))


def test_it_begins_from_the_checkpoint_of_a_language_model(folder, tmp_path):
    document = learning(steps=2)
    document["model"]["name"] = str(folder / "model")
    dpo = in_process.train(document | {"algorithm": {"name": "dpo"}}, tmp_path / "dpo", folder)
    document["model"] = {"fromRun": {"name": str(dpo.path), "checkpoint": "latest"}, "dtype": "float32"}
    job_config = TrainingJobConfig(
        name="second", attempt=1, spec=document, run_directory=str(tmp_path / "second"), channel="", door=str(tmp_path)
    )
    resolved, _ = from_run.resolve(job_config, CodeSnapshot(), lambda _: None)
    from_checkpoint = in_process.train(resolved.spec.document(), tmp_path / "second", folder)
    document["model"] = {"name": str(dpo.model), "dtype": "float32"}
    assert bits(from_checkpoint) == bits(in_process.train(document, tmp_path / "from-export", folder))


def test_a_language_model_cannot_resume_from_a_reward_model(folder, trained):
    resume_from = {"path": str(trained.path), "state": "weights"}
    model = {"name": str(folder / "model")}
    assert "has another head" in refused(model=model, data={"maxPromptTokens": 64}, resumeFrom=resume_from).message


def test_a_reward_model_on_vllm_gives_the_run_of_one_on_transformers(folder, trained, tmp_path):
    expected = in_process.train(using(trained.model, steps=3), tmp_path / "transformers", folder)
    file = copy_example("rlhf.yaml", folder, tmp_path / "example")
    settings = (
        f"auxiliaryModels=[{{name: preferences, model: {trained.model}, dtype: float32}}]",
        "data={train: {path: rows.jsonl}, maxPromptTokens: 16}",
        "training={steps: 3, batchSize: 4, learningRate: 0.003}",
        "rollout={engine: transformers, maxNewTokens: 6}",
        "cluster=null",
    )
    directory = launch(file, tmp_path / "vllm", *settings)
    for name in ("reward", "rewardStd", "gradNorm"):
        assert column(directory, name) == pytest.approx(column(expected, name), rel=1e-3)


@pytest.mark.skipif(not PREFERENCES.is_file(), reason="needs the data in ../shared/data")
def test_public_preferences_give_a_reward_model_that_beats_chance_and_drives_grpo(tmp_path):
    rows = json.loads(PREFERENCES.read_text())
    tiny_model(tmp_path / "model", max_position_embeddings=1024)
    write_rows(tmp_path / "pairs.jsonl", rows[:-200])
    write_rows(tmp_path / "held-out.jsonl", rows[-200:])
    document = merge(learning(steps=50), {"data": {"maxTokens": 1024, "maxPromptTokens": 512}})
    reward_model = in_process.train(document, tmp_path / "reward-model", tmp_path)
    accuracy = reward_model.evaluations()[-1]["eval/held-out/accuracy"]

    write_rows(tmp_path / "rows.jsonl", [{"prompt": row["instruction"]} for row in rows[:100]])
    write_rows(tmp_path / "test.jsonl", [{"prompt": row["instruction"]} for row in rows[-50:]])
    data = {"eval": [{"path": "test.jsonl", "samples": 4}], "maxPromptTokens": 256}
    policy = in_process.train(merge(using(reward_model.model, steps=25), {"data": data}), tmp_path / "policy", tmp_path)
    evaluated = pandas.read_parquet(policy.rollouts).query("split == 'eval'")
    by_prompt = evaluated.pivot_table("reward", index="row_id", columns="step")
    gains = by_prompt[25] - by_prompt[0]
    print(f"The accuracy is {accuracy}, and the held-out reward rose by {gains.mean():.2f} ± {gains.sem():.2f}")
    assert accuracy > 0.6  # Chance gives over 0.6 on 200 pairs in 2 of 1,000 tries.
    assert gains.mean() > 3 * gains.sem()
