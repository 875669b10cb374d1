import json

import pytest

from kubectl_nrl.manifest.loading import load
from nrl_api.protocol.job_config import JobConfig
from nrl_api.spec.presets import ONLINE
from tests.support.common import EXAMPLES, spec


def sent(run_spec):
    return JobConfig(name="run", attempt=1, spec=run_spec, run_directory="a", channel="b", door="c").dumps()


def received(run_spec):
    return type(run_spec).model_validate(json.loads(sent(run_spec))["spec"])


@pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)
def test_an_example_means_the_same_to_its_trainer(example):
    run_spec = load(str(example)).run.spec
    assert received(run_spec).document() == run_spec.document()


@pytest.mark.parametrize("preset", ONLINE)
def test_a_value_that_is_only_another_presets_default_stays(preset):
    grpo = spec().algorithm.document()
    algorithm = {"name": preset, "teacher": "a"} | {part: grpo[part] for part in ("kl", "groupSize", "aggregation")}
    run_spec = spec(algorithm=algorithm, auxiliaryModels=[{"name": "a", "model": "b"}])
    assert received(run_spec).document() == run_spec.document()


def test_a_trainer_hears_of_no_field_that_the_run_does_not_use():
    stored = spec(spec().document())  # As the API server fills it in.
    assert not json.loads(sent(stored))["spec"].keys() & {"deadlines", "retries", "cluster", "suspend"}


def test_a_spec_past_its_size_is_refused_for_a_cluster():
    large = spec(env=[{"name": f"V{index}", "value": "x" * 30_000} for index in range(7)])
    assert "spec: may have 200000 bytes" in large.cluster_errors()[0]
