"""The run that `evaluate` makes of another."""

import pytest

from kubectl_nrl.launch.evaluating import evaluation_spec
from kubectl_nrl.manifest import editing
from kubectl_nrl.manifest.loading import load
from kubectl_nrl.manifest.overrides import override_of
from nrl_api.errors import UserError
from tests.support.common import EXAMPLES, spec

DIRECTORY = "/workspace/runs/run-1"
HELD_OUT = {"eval": [{"path": "org/held"}]}
JUDGED = {"rewards": [{"name": "judge", "prompt": "{reply}"}], "auxiliaryModels": [{"name": "j", "model": "org/j"}]}


def evaluation_of(source, checkpoint="all", **settings):
    overrides = [override_of(path, value) for path, value in settings.items()]
    return editing.validated("run", evaluation_spec(source.document(), DIRECTORY, checkpoint, overrides)).spec


@pytest.mark.parametrize("name", EXAMPLES)
def test_every_example_that_trains_can_be_evaluated(name):
    source = load(str(EXAMPLES[name])).run.spec
    if source.entrypoint or not source.learns:
        pytest.skip("it has no checkpoints of our trainer")
    held_out = {"path": "org/held"} | ({"rewards": [{"name": "exact"}]} if source.algorithm.is_online else {})
    evaluation = evaluation_of(source, **{} if source.data.eval else {"data.eval": [held_out]})
    assert evaluation.evaluation.run == DIRECTORY
    assert evaluation.model.lora == source.model.lora
    assert list(evaluation.data.sets) == [f"eval[{index}]" for index in range(len(evaluation.data.eval))]


def test_it_measures_as_the_run_did():
    source = spec(data=HELD_OUT | {"systemPrompt": "hi"}, rollout={"maxNewTokens": 9}, training={"seed": 3}, **JUDGED)
    evaluation = evaluation_of(source, "best")
    assert evaluation.model.from_run.document() == {"name": DIRECTORY, "checkpoint": "best"}
    assert evaluation.evaluation.run is None
    assert evaluation.data.system_prompt == "hi"
    assert evaluation.training.seed == 3
    for field in ("rewards", "rollout", "auxiliary_models"):
        assert getattr(evaluation, field) == getattr(source, field)


def test_a_judge_that_only_the_training_asked_takes_no_pods():
    evaluation = evaluation_of(spec(**JUDGED), **{"data.eval": [{"path": "a", "rewards": [{"name": "math"}]}]})
    assert evaluation.rewards is None
    assert evaluation.auxiliary_models is None


def test_what_the_user_sets_is_refused_and_not_dropped():
    with pytest.raises(UserError, match=r"evaluation\.everySteps: needs"):
        evaluation_of(spec(data=HELD_OUT), **{"evaluation.everySteps": 3})
    with pytest.raises(UserError, match="has no evaluation set; give one"):
        evaluation_of(spec())
