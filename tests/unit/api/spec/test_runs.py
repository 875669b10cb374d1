"""The fields that tie a run to its past and to other runs."""

import pytest

from kubectl_nrl.manifest.loading import load
from nrl_api.spec.recovery import Best
from tests.support.bad_specs.runs import BAD_SPECS
from tests.support.common import manifest, spec, write_manifest


@pytest.mark.parametrize(("changes", "field", "words"), BAD_SPECS)
def test_a_bad_spec_gets_one_line(nrl, tmp_path, changes, field, words):
    code, _, err = nrl("validate", "-f", write_manifest(tmp_path / "run.yaml", manifest(**changes)))
    (line,) = err.splitlines()
    assert code == 1
    assert f" {field}: " in line
    assert words in line


def test_a_model_from_a_run_has_no_name_in_its_document():
    model = spec(model={"name": None, "fromRun": {"name": "sft", "checkpoint": 20}}).model
    assert model.without_defaults() == {"fromRun": {"name": "sft", "checkpoint": 20}}
    assert model.from_run.step == 20


def test_a_training_manifest_that_is_to_evaluate_gets_all_of_its_errors_at_once(nrl, tmp_path):
    document = manifest(
        mode="evaluate",
        data={"eval": [{"path": "org/held", "rewards": [{"name": "exact"}]}]},
        checkpoints={"best": {"metric": "eval/test/reward"}},
        evaluation={"everySteps": 5},
    )
    _, _, err = nrl("validate", "-f", write_manifest(tmp_path / "run.yaml", document))
    fields = [line.split(": ")[2] for line in err.splitlines()]
    assert fields == ["spec.rewards", "spec.checkpoints.best", "spec.evaluation.everySteps"]


@pytest.mark.parametrize(
    ("changes", "metric", "sign"),
    [
        ({}, "eval/a/reward", 1),
        ({"checkpoints": {"best": {"metric": "eval/b/pass@1"}}}, "eval/b/pass@1", 1),
        ({"checkpoints": {"best": {"metric": "entropy", "mode": "min"}}}, "eval/a/reward", 1),
        ({"algorithm": {"name": "sft"}}, "eval/a/loss", -1),
    ],
)
def test_evaluations_are_compared_by_the_best_checkpoints_metric_or_else_the_first_sets(changes, metric, sign):
    criterion = Best.of_evaluations({"data": {"eval": [{"name": "a"}, {"name": "b"}]}} | changes)
    assert criterion.metric == metric
    assert criterion.sign == sign


@pytest.mark.parametrize(("name", "rebased"), [("sft", "sft"), ("./sft", "./team/sft")])
def test_in_a_base_a_path_starts_from_that_base_and_a_runs_name_stays(tmp_path, name, rebased):
    (tmp_path / "team/sft").mkdir(parents=True)
    write_manifest(tmp_path / "team/base.yaml", manifest(model={"name": None, "fromRun": {"name": name}}))
    file = write_manifest(tmp_path / "run.yaml", {"extends": "team/base.yaml"})
    assert load(str(file)).run.spec.model.from_run.name == rebased
