"""The default learning rate depends on `model.lora`, so the models supply it and the API server does not."""

import pytest
import yaml

from nrl_api.spec import unused_fields
from tests.support.common import CHECKOUT, spec
from tests.unit.api.schema.test_without_defaults import received

LORA = {"model": {"lora": {}}}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 1e-6),
        (LORA, 1e-5),
        (LORA | {"training": {"steps": 3}}, 1e-5),
        (LORA | {"training": {"learningRate": 1e-6}}, 1e-6),
        (LORA | {"training": {"learningRate": 0}}, 0),
        ({"training": {"learningRate": 1e-5}}, 1e-5),
    ],
)
def test_the_learning_rate_that_the_trainer_gets(changes, expected):
    assert received(spec(**changes)).training.learning_rate == expected


def test_the_default_is_left_out_of_the_manifest_that_goes_to_the_cluster():
    written = spec(**LORA, training={"steps": 3}).model_dump(by_alias=True, exclude_unset=True)
    assert written["training"] == {"steps": 3}


def test_the_api_server_fills_in_no_learning_rate():
    crd = next(yaml.load_all((CHECKOUT / "crds/rlruns.nrl.dev.yaml").read_text(), yaml.CSafeLoader))
    (version,) = crd["spec"]["versions"]
    training = version["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]["training"]
    assert "default" not in training["properties"]["learningRate"]
    assert "learningRate" not in training["default"]


def test_a_run_that_does_not_learn_is_not_warned_of_the_default():
    evaluation = {"mode": "evaluate", "data": {"eval": [{"name": "test", "path": "rows.jsonl"}]}}
    by_default, explicit = (spec(evaluation, **LORA, training=training) for training in ({}, {"learningRate": 0.1}))
    assert "learningRate" not in str(unused_fields.warnings(by_default))
    assert "learningRate" in str(unused_fields.warnings(explicit))
