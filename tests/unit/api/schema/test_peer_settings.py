"""The table of other frameworks' settings, and the answer to one of them in a manifest."""

import dataclasses

import pytest

from nrl_api.errors import UserError
from nrl_api.rlrun import RLRun
from nrl_api.schema import openapi
from nrl_api.schema.peer_settings import SETTINGS_BY_TOPIC
from nrl_api.schema.validation import validate
from nrl_api.spec.root import Spec
from tests.support.common import manifest

SETTINGS = [setting for settings in SETTINGS_BY_TOPIC.values() for setting in settings]


def test_each_of_our_names_is_a_field_and_each_missing_one_has_a_reason():
    fields = {path for path, _, _ in openapi.fields(openapi.schema_of(Spec))}
    assert [setting.ours for setting in SETTINGS if setting.ours and setting.ours not in fields] == []
    assert [setting for setting in SETTINGS if not (setting.ours or setting.note)] == []


@pytest.mark.slow
def test_trls_names_are_those_of_the_installed_trl():
    trl = pytest.importorskip("trl")
    configs = (
        trl.GRPOConfig,
        trl.SFTConfig,
        trl.DPOConfig,
        trl.DistillationConfig,
        trl.ModelConfig,
        pytest.importorskip("trl.scripts.grpo").GRPOScriptArguments,
    )
    known = {field.name for config in configs for field in dataclasses.fields(config)} | {"reward_funcs"}
    assert [name for setting in SETTINGS for name in setting.theirs["TRL"] if name not in known] == []


@pytest.mark.parametrize(
    ("changes", "answer"),
    [
        ({"rollout": {"n": 16}}, "verl's rollout.n is spec.algorithm.groupSize here"),
        ({"algorithm": {"numGenerations": 16}}, "TRL's num_generations is spec.algorithm.groupSize here"),
        ({"training": {"adam_epsilon": 0.1}}, "TRL's adam_epsilon is spec.training.optimizer.epsilon here"),
        ({"training": {"lr": 0.1}}, "verl's actor.optim.lr is spec.training.learningRate here"),
        ({"grpo": {"val_period": 5}}, "NeMo-RL's grpo.val_period is spec.evaluation.everySteps here"),
        (
            {"actor_rollout_ref": {"actor": {"ppo_mini_batch_size": 32}}},
            "verl's actor.ppo_mini_batch_size is spec.algorithm.updates.miniBatchSize here (It counts prompts)",
        ),
        ({"trainer.total_epochs": 1}, "verl's trainer.total_epochs is spec.training.epochs here"),
        (
            {"rollout": {"min_p": 0.1}},
            "TRL's min_p has no field here (Only the temperature, top-p and top-k shape the sampling)",
        ),
        ({"rollout": {"top_p": 0.9}}, "did you mean topP?"),
        ({"trainig": {"learningRate": 0.1}}, "did you mean training?"),
    ],
    ids=str,
)
def test_an_unknown_field_of_theirs_is_answered_with_ours(changes, answer):
    with pytest.raises(UserError) as error:
        validate(RLRun, manifest(**changes))
    (problem,) = error.value.problems
    assert problem.partition(": unknown field; ")[2] == answer
