"""The spec of a rehearsal."""

import pytest

from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.preflight import rehearsal

NOISE = "nrl_trainer.preflight.rehearsal:noise"
WITH_REWARDS = {"name": "a", "path": "a.jsonl", "workflow": {"name": "flow:play"}, "rewards": [{"name": "math"}]}
WITHOUT_REWARDS = {"name": "b", "path": "b.jsonl", "workflow": {"name": "flow:play"}}


@pytest.mark.parametrize(
    ("mixture", "lists"),
    [
        ([WITH_REWARDS], {"data.mixture[0].rewards": ["math", NOISE]}),
        ([WITH_REWARDS, WITHOUT_REWARDS], {"rewards": [NOISE], "data.mixture[0].rewards": ["math", NOISE]}),
    ],
)
def test_every_set_gets_the_noise_reward_and_no_list_is_left_unused(tmp_path, mixture, lists):
    spec = TrainingSpec.model_validate({"model": {"name": "model"}, "data": {"mixture": mixture}})
    shrunk = rehearsal._shrunk_spec(spec, tmp_path)
    assert {field: [reward.name for reward in rewards] for field, rewards in shrunk.reward_lists.items()} == lists
