"""The examples of environments, with the real libraries and a tiny model."""

import pytest

from tests.support.common import CHECKOUT, outcome
from tests.support.example_launching import copy_example, launch, samples
from tests.support.trainer import in_process

pytestmark = pytest.mark.slow
FOLDER = CHECKOUT / "examples/environments"
SMALL = {"training": {"steps": 2, "batchSize": 4, "learningRate": 0.01}, "algorithm": {"groupSize": 8}}


def document(name, project, **changes):
    local = {"model": {"name": str(project / "model"), "dtype": "float32"}, "code": {"path": str(FOLDER)}}
    rollout = {"rollout": {"engine": "transformers", "maxNewTokens": 8}}
    return in_process.example(f"environments/{name}.yaml", **in_process.merge(SMALL | local | rollout, changes))


def require_learning(directory):
    rows = directory.metrics()
    assert len(rows) == 2
    assert max(row["gradNorm"] for row in rows) > 0
    assert max(row["logprobGap"] for row in rows) < 1e-4


def test_openenv_drives_a_local_launch(project, tmp_path):
    folder = copy_example("environments", project, tmp_path / "example")
    settings = ("training.steps=2", "training.batchSize=4", "rollout.engine=transformers", "rollout.maxNewTokens=6")
    directory = launch(folder / "openenv.yaml", tmp_path / "run", *settings)
    require_learning(directory)
    conversations = [[message["content"] for message in sample["messages"]] for sample in samples(directory)]
    assert {conversation[0] for conversation in conversations} == {"Guess my number from 1 to 9."}
    assert any({"Higher.", "Lower."} & set(conversation) for conversation in conversations)


def test_verifiers_drives_a_run_that_resumes_bit_for_bit(project, tmp_path):
    held_out = {"path": "builtin:environment", "firstRow": 596, "rows": 4}
    run = document("verifiers", project, data={"eval": [held_out]})
    whole = in_process.train(run, tmp_path / "whole", FOLDER)
    require_learning(whole)
    assert [0 < row["eval/test/reward"] < 1 for row in whole.evaluations()] == [True, True]
    in_process.train(run, tmp_path / "resumed", FOLDER, stop_after=1)
    assert outcome(in_process.train(run, tmp_path / "resumed", FOLDER)) == outcome(whole)


def test_reasoning_gym_drives_a_run(project, tmp_path):
    changes = {
        "environment": {"args": {"max_terms": 2, "max_digits": 1}},
        "data": {"train": {"rows": 50}, "eval": [{"path": "builtin:environment", "rows": 4}]},
    }
    directory = in_process.train(document("reasoning-gym", project, **changes), tmp_path / "run", FOLDER)
    require_learning(directory)
    assert len(directory.evaluations()) == 2
    assert all("arithmetic problem" in sample["messages"][0]["content"] for sample in samples(directory))


def test_a_mixture_has_an_environment_beside_generated_rows(project, tmp_path):
    run = document("mixture", project)
    legs, products = run["data"]["mixture"]
    legs |= {"rows": 20}
    legs["environment"] |= {"name": "chain_sum"}  # The questions on legs are longer than the tiny model's context.
    products |= {"rows": 20, "rewards": [{"name": "length", "targetTokens": 1}]}
    directory = in_process.train(run, tmp_path / "run", FOLDER)
    require_learning(directory)
    for row in directory.metrics():
        assert {"source/legs/reward", "source/products/reward"} <= row.keys()
