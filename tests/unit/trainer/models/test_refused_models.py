"""Models that preflight refuses, since we would train them wrongly."""

import json

import pytest
from transformers import AutoConfig

from nrl_api.errors import UserError
from tests.support.common import tiny_model
from tests.support.trainer.checking import checked_inputs

SPLIT_SAMPLES = {"training": {"parallelism": {"context": 2}}, "cluster": {"trainer": {"replicas": 2}}}


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("mamba", SPLIT_SAMPLES, "context: .* cannot be split, since it has recurrent layers; use 1"),
        ("bloom", SPLIT_SAMPLES, "context: .* cannot be split, since its attention cannot be replaced; use 1"),
        ("llama", {"rollout": {"maxNewTokens": 256}}, "maxNewTokens: leaves no room"),
        ("llama", {"model": {"name": "./missing"}}, "there is no folder"),
    ],
)
def test_a_model_that_we_would_train_wrongly_is_refused(tmp_path, family, changes, words):
    with pytest.raises(UserError, match=words):
        checked_inputs(**{"model": {"name": str(tiny_model(tmp_path, family))}} | changes)


@pytest.mark.parametrize("family", ["t5", "bart", "vit"])
def test_a_model_that_is_not_causal_is_refused(tmp_path, family):
    AutoConfig.for_model(family).save_pretrained(tiny_model(tmp_path))
    with pytest.raises(UserError, match=f"{family} is not a causal language model"):
        checked_inputs(model={"name": str(tmp_path)})


def test_a_value_of_the_wrong_type_in_the_config_is_named(tmp_path):
    file = tiny_model(tmp_path) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"vocab_size": "64"}))
    with pytest.raises(UserError, match=r"cannot read the config of .* 'vocab_size' expected int, got str"):
        checked_inputs(model={"name": str(tmp_path)})
