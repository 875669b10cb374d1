"""Settings that work alone, tried together in whole attempts of a tiny model."""

import pandas
import pytest
from pydantic import ValidationError

from nrl_api.errors import UserError
from nrl_api.spec.recovery import Best
from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.storage import checkpoints
from nrl_operator.manifests.merge import merge
from tests.support.common import tiny_model, write_rows
from tests.support.trainer import in_process
from tests.support.trainer.in_process import bits, column

pytestmark = pytest.mark.slow
SCORES = """
def varied(completions, **_):
    return [sum(map(ord, text)) / 1000 for text in completions]

def not_for_three(completions, answer, **_):
    return [None if right == "3" else len(text) % 2 for text, right in zip(completions, answer)]
"""
REWARDS = [{"name": "scores:varied"}]
RUN = {
    "model": {"name": "model", "dtype": "float32"},
    "algorithm": {"groupSize": 4},
    "data": {"train": {"path": "rows.jsonl"}, "maxPromptTokens": 16},
    "rewards": REWARDS,
    "training": {"steps": 2, "batchSize": 4, "learningRate": 0.003},
    "rollout": {"engine": "transformers", "maxNewTokens": 6},
}
DISTILLED = {
    "algorithm": {"name": "distill", "teacher": "teacher"},
    "auxiliaryModels": [{"name": "teacher", "model": "model", "engine": "transformers", "dtype": "float32"}],
    "rewards": None,
}
SOURCES = [{"name": "scored", "path": "rows.jsonl", "rewards": REWARDS}, {"name": "taught", "path": "rows.jsonl"}]
PARTLY_SCORED = DISTILLED | {"data": {"train": None, "mixture": SOURCES}}
WARM_UP = {"warmUp": {"steps": 1}, "data": {"warmUp": {"path": "rows.jsonl"}}}
ROUNDS_OF_TWO = {"algorithm": {"sampling": "dynamic", "roundSize": 2}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("combined")
    tiny_model(folder / "model")
    write_rows(folder / "rows.jsonl", [{"prompt": f"{number}+0?", "answer": str(number)} for number in range(8)])
    (folder / "scores.py").write_text(SCORES)
    return folder


@pytest.fixture
def train(folder, tmp_path):
    def train(*changes, name="run", **options):
        document = RUN
        for change in changes:
            document = merge(document, change)
        return in_process.train(document, tmp_path / name, folder, **options)

    return train


def test_dynamic_sampling_keeps_a_source_that_only_a_teacher_judges(train):
    directory = train(PARTLY_SCORED, {"algorithm": {"sampling": "dynamic", "filterMetric": "scores:varied"}})
    learned_from = pandas.read_parquet(directory.rollouts).dropna(subset="advantage")
    assert set(learned_from.source) == {"scored", "taught"}
    assert column(directory, "keptShare") == [1, 1]


@pytest.mark.parametrize(
    ("changes", "algorithm", "words"),
    [
        (DISTILLED, {"sampling": "dynamic"}, "the run has none"),
        (PARTLY_SCORED, {"advantage": "batch-normalized"}, "must compare within groups"),
    ],
)
def test_rewards_that_are_not_there_are_never_compared(changes, algorithm, words):
    with pytest.raises(ValidationError, match=words):
        TrainingSpec.model_validate(merge(merge(RUN, changes), {"algorithm": algorithm}))


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": {"sampling": "dynamic", "filterMetric": "scores:not_for_three"}},
        {"data": {"curriculum": {"metric": "scores:not_for_three"}}},
    ],
)
def test_a_row_that_the_chosen_reward_does_not_apply_to_is_learned_from(train, changes):
    directory = train({"rewards": [*REWARDS, {"name": "scores:not_for_three"}], "training": {"batchSize": 8}}, changes)
    assert 3 in set(pandas.read_parquet(directory.rollouts).dropna(subset="advantage").row_id)


@pytest.mark.parametrize(
    ("before", "after"), [({}, {"training": {"batchSize": 10}}), (ROUNDS_OF_TWO, {"algorithm": {"roundSize": 10}})]
)
def test_epochs_count_rows_across_a_change_of_the_steps_size(train, before, after):
    epochs = {"training": {"steps": None, "epochs": 2, "batchSize": 2}}
    train(epochs, before, stop_after=3)
    assert column(train(epochs, before, after), "rows") == [2, 4, 6, 16]


def test_a_decay_over_epochs_with_dynamic_sampling_resumes_to_the_same_bits(train):
    changes = (WARM_UP, ROUNDS_OF_TWO, {"training": {"steps": None, "epochs": 2, "schedule": {"decay": "linear"}}})
    train(*changes, stop_after=3)
    assert bits(train(*changes)) == bits(train(*changes, name="uninterrupted"))


def test_a_warm_up_has_the_full_rate_before_a_decay(train):
    directory = train(WARM_UP, {"training": {"schedule": {"decay": "linear"}}})
    assert column(directory, "learningRate") == pytest.approx([0.003, 0.003, 0.0015])


def test_an_adapter_is_taken_over_without_its_dropout(train):
    first = train({"model": {"lora": {"rank": 4, "dropout": 0.1}}}, name="first")
    second = train({"model": {"lora": {"rank": 4}}, "resumeFrom": {"path": str(first.path), "state": "weights"}})
    assert second.record().history[0].source == str(first.checkpoints.folder(2))


def test_a_run_goes_back_only_with_a_new_buffer(train, tmp_path):
    changes = {"buffer": {"kind": "files"}, "checkpoints": {"everySteps": 1}}
    train(changes)
    rewind = {"resume": {"rewind": {"step": 1}}}
    with pytest.raises(UserError, match="keeps the steps up to 2"):
        train(changes, rewind)
    directory = train(changes, rewind, {"buffer": {"path": str(tmp_path / "new")}})
    assert [file.name for file in (tmp_path / "new").rglob("step-*")] == ["step-2.jsonl"]
    assert directory.exported_step() == 2


@pytest.mark.parametrize(("eval_sets", "metric"), [(None, "step"), ([{"path": "rows.jsonl"}], "eval/test/reward")])
def test_a_curriculums_biased_reward_does_not_choose_the_best_checkpoint(train, eval_sets, metric):
    directory = train({"data": {"curriculum": {}, "eval": eval_sets}, "checkpoints": {"everySteps": 1}})
    criterion = Best.of_spec(directory.record().spec)
    assert criterion.metric == metric
    assert checkpoints.best(directory.checkpoints.complete(), criterion).step == 2
