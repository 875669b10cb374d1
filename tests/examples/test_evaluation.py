"""The examples that evaluate while they train, and afterwards."""

import pytest

from tests.support.example_launching import VOWELS, copy_example, launch

pytestmark = pytest.mark.slow
GREEDY = "eval/greedy/reward"
WARM = "data.eval[0].temperature=1"  # Or the tiny model would have the same result from step 2 on.


@pytest.fixture(scope="module")
def trained(project, tmp_path_factory):
    file = copy_example("evaluation.yaml", project, tmp_path_factory.mktemp("project"))
    schedule = ("training.steps=7", "training.learningRate=0.003", "evaluation.everySteps=2", "checkpoints.keep=2")
    more = (WARM, "data.eval[1].passReward=0.25", "checkpoints.best.mode=min")
    return launch(file, tmp_path_factory.mktemp("run"), *VOWELS, *schedule, *more)


def test_each_set_is_measured_at_the_start_on_the_interval_and_at_the_end(trained):
    first, *_, last = rows = trained.evaluations()
    assert [row["step"] for row in rows] == [0, 2, 4, 6, 7]
    assert 0 < first["eval/sampled/pass@1"] < first["eval/sampled/pass@4"] <= 1
    assert last["eval/sampled/reward"] > first["eval/sampled/reward"]


def test_an_evaluation_chooses_the_best_checkpoint(trained):
    lowest = min(trained.evaluations()[1:], key=lambda row: row[GREEDY])["step"]
    assert lowest < 6
    assert [stored.step for stored in trained.checkpoints.complete()] == [7, 6, lowest]


def test_evaluating_changes_nothing_of_the_training(project, trained, tmp_path):
    without = ("data.eval=null", "evaluation=null", "checkpoints=null", "training.learningRate=0.003")
    file = copy_example("evaluation.yaml", project, tmp_path / "project")
    plain = launch(file, tmp_path / "run", *VOWELS, *without, "training.steps=7")
    assert len({(run.model / "model.safetensors").read_bytes() for run in (plain, trained)}) == 1


def test_evaluating_later_gives_the_same_for_each_checkpoint_and_for_the_model(project, trained, tmp_path):
    file = copy_example("evaluate.yaml", project, tmp_path / "project")
    during = {row["step"]: row[GREEDY] for row in trained.evaluations()}
    later = launch(file, tmp_path / "each", *VOWELS, WARM, f"evaluation.run={trained.path}")
    steps = sorted(stored.step for stored in trained.checkpoints.complete())
    assert [(row["step"], row[GREEDY]) for row in later.evaluations()] == [(step, during[step]) for step in steps]
    assert len({during[step] for step in steps}) == 3
    assert later.metrics() == []
    assert later.checkpoints.complete() == []

    (alone,) = launch(file, tmp_path / "alone", *VOWELS, WARM, "evaluation=null").evaluations()
    assert alone[GREEDY] == during[0] != during[7]


def test_an_evaluation_in_the_background_gives_what_its_checkpoint_gives_later(project, tmp_path):
    file = copy_example("evaluation.yaml", project, tmp_path / "project")
    schedule = ("training.steps=9", "training.learningRate=0.003", "evaluation.everySteps=3", "checkpoints.keep=9")
    overlap = ("rollout.maxStaleness=2", "cluster.rollout={replicas: 1}", "checkpoints.everySteps=100")
    streamed = launch(file, tmp_path / "streamed", *VOWELS, WARM, *schedule, *overlap)
    log = streamed.log(1).read_text()
    assert log.index("Evaluating step 3 in the background") < log.index("Step 4/9") < log.index("Evaluation of step 3")
    during = {row["step"]: row[GREEDY] for row in streamed.evaluations()}
    assert list(during) == [0, 3, 6, 9]
    assert len(set(during.values())) == 4
    in_checkpoints = {stored.step: stored.manifest.metrics[GREEDY] for stored in streamed.checkpoints.complete()}
    assert in_checkpoints == {step: during[step] for step in (3, 6, 9)}

    file = copy_example("evaluate.yaml", project, tmp_path / "later")
    later = launch(file, tmp_path / "each", *VOWELS, WARM, f"evaluation.run={streamed.path}")
    assert {row["step"]: row[GREEDY] for row in later.evaluations()} == in_checkpoints
