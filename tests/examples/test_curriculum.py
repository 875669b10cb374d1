"""The curriculum on a task of which a tiny model can learn only an eighth: the rest is too easy or too hard for it."""

import random

import pytest

from tests.support.common import write_rows
from tests.support.trainer import in_process
from tests.support.trainer.in_process import bits, column
from tests.support.trainer.taught_models import taught_model

pytestmark = pytest.mark.slow
LETTERS = "abcd"
LENGTH = 4
MARKS = f"""
def right_letters(completions, answer, **_):
    return [sum(map(str.__eq__, text, right)) / {LENGTH} for text, right in zip(completions, answer)]
"""
TARGET = 0.5  # The reward begins near 0.45, and can reach 0.5625.
RATE = 3e-4  # Without a curriculum, the model learns more slowly with both 1e-4 and 1e-3.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each of 8 rows has a word to be found by guessing. On 28 rows the model is always right, and on 28 wrong."""
    folder = tmp_path_factory.mktemp("curriculum")
    generator = random.Random(0)

    def word():
        return "".join(generator.choices(LETTERS, k=LENGTH))

    learnable = [{"prompt": f"{name}?", "answer": word()} for name in "klmnopqr"]
    easy = [{"prompt": f"{number}.", "answer": "z" * LENGTH} for number in range(10, 38)]
    hard = [{"prompt": f"{number}.", "answer": "y" * LENGTH} for number in range(38, 66)]
    conversations = [(row["prompt"], word()) for row in learnable for _ in range(16)]
    conversations += [(row["prompt"], "z" * LENGTH) for row in easy + hard]
    taught_model(folder / "model", conversations)
    write_rows(folder / "rows.jsonl", learnable + easy + hard)
    (folder / "marks.py").write_text(MARKS)
    return folder


def small(*, curriculum=True, seed=0, steps=12, rate=RATE, evaluates=False, **changes):
    data = {
        "train": {"path": "rows.jsonl", "subset": None},
        "eval": [{"name": "test", "path": "rows.jsonl", "samples": 8}] if evaluates else None,
        "curriculum": {} if curriculum else None,
        "maxPromptTokens": 16,
    }
    defaults = {
        "model": {"name": "model"},
        "data": data,
        "rewards": [{"name": "marks:right_letters"}],
        "training": {"epochs": None, "steps": steps, "batchSize": 8, "learningRate": rate, "seed": seed},
        "rollout": {"engine": "transformers", "maxNewTokens": LENGTH},
        "checkpoints": None,
    }
    return in_process.example("curriculum.yaml", **defaults | changes)


@pytest.mark.timeout(900)
def test_it_reaches_the_same_reward_with_at_most_60_percent_of_the_completions(folder, tmp_path):
    def has_reached_target(directory):
        return any(evaluation["eval/test/reward"] >= TARGET for evaluation in directory.evaluations())

    def completions_to_target(curriculum, seed):
        document = small(curriculum=curriculum, seed=seed, steps=400, evaluates=True, evaluation={"everySteps": 8})
        directory = in_process.train(document, tmp_path / f"{curriculum}-{seed}", folder, stop_when=has_reached_target)
        return int(column(directory, "rows")[-1]) * directory.record().spec["algorithm"]["groupSize"]

    uniform, chosen = ([completions_to_target(curriculum, seed) for seed in (1, 2, 3)] for curriculum in (False, True))
    print(f"The completions of each seed were {uniform} without the curriculum, and {chosen} with it")
    assert sum(chosen) <= 0.6 * sum(uniform)


@pytest.mark.parametrize("algorithm", [{}, {"sampling": "dynamic", "maxRounds": 2}], ids=["all", "dynamic"])
def test_it_resumes_to_the_same_bits(folder, tmp_path, algorithm):
    document = small(algorithm=algorithm)
    uninterrupted = in_process.train(document, tmp_path / "uninterrupted", folder)
    in_process.train(document, tmp_path / "resumed", folder, stop_after=9)
    assert bits(in_process.train(document, tmp_path / "resumed", folder)) == bits(uninterrupted)
    assert column(uninterrupted, "skippedRowShare")[0] == 0
    assert max(column(uninterrupted, "skippedRowShare")[9:]) > 0.3


def test_with_staleness_a_resumed_run_draws_the_same_prompts(folder, tmp_path):
    """The weights stand still, since a resumed run's engines have fresher ones, and would earn other rewards."""
    document = small(steps=14, rate=0)
    document["rollout"]["maxStaleness"] = 2
    uninterrupted = in_process.train(document, tmp_path / "uninterrupted", folder)
    in_process.train(document, tmp_path / "resumed", folder, stop_after=9)
    resumed = in_process.train(document, tmp_path / "resumed", folder)
    for name in ("reward", "skippedRowShare"):
        assert column(resumed, name) == column(uninterrupted, name)
    assert resumed.checkpoints.complete()[0].manifest.curriculum == (
        uninterrupted.checkpoints.complete()[0].manifest.curriculum
    )
    assert max(column(resumed, "skippedRowShare")[9:]) > 0.3
