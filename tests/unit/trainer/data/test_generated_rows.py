"""Rows that a function or an environment makes from their numbers."""

import json
import sys
from itertools import count

import pytest
from pydantic import ValidationError

from kubectl_nrl.launch.evaluating import evaluation_spec
from kubectl_nrl.launch.local_paths import LocalPaths
from kubectl_nrl.manifest.editing import validated
from kubectl_nrl.manifest.loading import Manifest
from nrl_api.errors import UserError
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.preflight.data import DataChecks
from nrl_trainer.preflight.findings import Findings
from tests.support.common import EXAMPLES, manifest, spec, write_manifest

TASKS = {"path": "builtin:environment", "rows": 3}
GYM = {"kind": "reasoning-gym", "name": "chain_sum"}
QUIZ = {"kind": "verifiers", "name": "quiz"}
_MODULE_NUMBERS = count()


def tables(run_spec, project=None):
    findings = Findings()
    checks = DataChecks(run_spec, CodeSnapshot(project=project), findings, None)
    checks.read(lambda _: None)
    findings.raise_if_any()
    return checks.tables


@pytest.fixture
def generate(tmp_path, monkeypatch):
    """Reads three rows to train on and two held-out ones, from a function with the given result."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def read(expression):
        module = f"generated_rows_{next(_MODULE_NUMBERS)}"
        (tmp_path / f"{module}.py").write_text(f"import os, random\ndef row(n):\n    return {expression}\n")
        rows = {"path": f"{module}:row", "rows": 3}
        return tables(spec(data={"train": rows, "eval": [rows | {"rows": 2}]}), tmp_path)

    return read


def test_a_function_makes_each_row_of_its_number(generate, caplog):
    expression = "{'prompt': str(n), 'answer': random.random()}"
    first = generate(expression)
    assert [row["prompt"] for row in first["train"].rows] == ["0", "1", "2"]
    assert [row["prompt"] for row in first["eval[0]"].rows] == ["1000000000", "1000000001"]
    assert generate(expression)["train"].fingerprint == first["train"].fingerprint
    assert "also rows to train on" not in caplog.text


def test_held_out_rows_that_are_trained_on_are_counted(generate, caplog):
    generate("{'prompt': str(n % 4 * 2 % 6 if n < 9 else n % 2)}")
    assert "data.eval[0]: 1 of its 2 rows are also rows to train on" in caplog.text


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("{'prompt': os.urandom(8).hex()}", "two different rows of the number 0"),
        ("{'prompt': str(1 / (n - 2))}", "failed on the number 2: ZeroDivisionError"),
        ("'text'", "must return a dict of columns"),
        ("{'prompt': 'a', 'seen': {1}}", "no JSON"),
    ],
)
def test_a_bad_function_is_named(generate, expression, words):
    with pytest.raises(UserError, match=rf"^spec\.data\.train\.path: .*{words}"):
        generate(expression)


def test_a_run_that_only_evaluates_has_the_same_held_out_tasks():
    document = spec(environment=GYM, rewards=None, data={"train": TASKS, "eval": [TASKS]}).without_defaults()
    training = tables(validated("demo", document).spec)
    evaluating = tables(validated("demo", evaluation_spec(document, "/workspace/run", "latest", [])).spec)
    assert [row["task"] for row in training["train"].rows] == [0, 1, 2]
    assert evaluating["eval[0]"].fingerprint == training["eval[0]"].fingerprint != training["train"].fingerprint


def test_evaluate_drops_an_environment_that_only_the_training_had():
    data = {"train": TASKS, "eval": [TASKS | {"environment": GYM}]}
    document = spec(environment=QUIZ, rewards=None, data=data).without_defaults()
    evaluating = validated("demo", evaluation_spec(document, "/workspace/run", "latest", [])).spec
    assert list(evaluating.workflows) == ["data.eval[0].environment"]


@pytest.mark.parametrize(
    ("environment", "held_out", "words"),
    [
        (None, TASKS, "no environment to take tasks from"),
        (GYM, TASKS | {"firstRow": 2}, "trains on the rows 0 to 2; begin at 3"),
        (QUIZ, TASKS, "since verifiers' task sets end"),
        (QUIZ, TASKS | {"firstRow": 0, "environment": QUIZ | {"args": {"agent": {}}}}, "trains on the rows 0 to 2"),
    ],
)
def test_tasks_that_are_missing_or_not_held_out_are_refused(environment, held_out, words):
    with pytest.raises(ValidationError, match=words):
        spec(environment=environment, data={"train": TASKS, "eval": [held_out]})


def test_another_split_of_a_task_set_may_have_the_same_numbers():
    test_split = TASKS | {"firstRow": 0, "environment": QUIZ | {"args": {"taskset": {"split": "test"}}}}
    run_spec = spec(environment=QUIZ, data={"train": TASKS, "eval": [test_split]})
    assert run_spec.data.eval[0].row_numbers == run_spec.data.train.row_numbers


@pytest.mark.parametrize(
    ("changes", "module"),
    [
        ({"environment": {"kind": "openenv", "name": "guessing_game:app"}}, "guessing_game.py"),
        ({"environment": {"kind": "verifiers", "name": "reverse-words"}}, "reverse_words.py"),
        ({"data": {"train": {"path": "products:row", "rows": 2}}}, "products.py"),
    ],
)
def test_launch_takes_the_project_that_holds_the_code(changes, module):
    run = validated("demo", manifest(**changes)["spec"])
    paths = LocalPaths.of(Manifest(run, EXAMPLES["environments/openenv.yaml"].parent))
    assert [file.name for file in paths.modules] == [module]


def test_a_bases_function_is_not_taken_for_a_path(nrl, tmp_path):
    (tmp_path / "bases").mkdir()
    write_manifest(tmp_path / "bases/base.yaml", manifest(data={"train": {"path": "sums:row", "rows": 2}}))
    write_manifest(tmp_path / "run.yaml", {"extends": "bases/base.yaml"})
    _, output, _ = nrl("validate", "-f", tmp_path / "run.yaml", "-o", "json")
    assert json.loads(output)["spec"]["data"]["train"]["path"] == "sums:row"


@pytest.mark.slow
def test_the_verb_data_shows_tasks_and_generated_rows(nrl, project):
    file = EXAMPLES["environments/mixture.yaml"]
    settings = [f"model.name={project / 'model'}", "rollout.maxNewTokens=8"]
    settings += ["data.mixture[0].rows=5", "data.mixture[1].rows=5"]
    code, output, errors = nrl("data", "-f", file, *(f"--set={setting}" for setting in settings))
    assert code == 0, errors
    assert "Task 0" in output
    assert "End with the number." in output
