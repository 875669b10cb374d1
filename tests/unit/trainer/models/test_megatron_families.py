"""How Megatron's families are found, and how their layers are divided."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig

from nrl_api.spec.parallelism import Parallelism
from nrl_trainer.models.megatron import families, registry
from nrl_trainer.models.megatron.stages import layers_by_stage
from tests.support.trainer import models

NEW_FAMILY = """
from nrl_trainer.models.megatron.families.llama import describe

MODEL_TYPES = ("helium",)
"""


def test_a_new_module_is_all_that_a_family_needs(tmp_path, monkeypatch):
    config = AutoConfig.for_model("helium")
    assert "this model is helium" in registry.unsupported_reason(config)
    (tmp_path / "helium.py").write_text(NEW_FAMILY)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    monkeypatch.setattr(registry, "_describers", registry._describers.__wrapped__)
    assert len(registry.describe(config).layers) == config.num_hidden_layers
    del sys.modules[f"{families.__name__}.helium"]


def test_each_type_has_a_tiny_model_that_is_compared_with_transformers():
    assert sorted(map(models.model_type, models.FAMILIES)) == registry.model_types()


@pytest.mark.parametrize("model_type", registry.model_types())
def test_the_default_config_of_each_type_is_accepted(model_type):
    assert registry.unsupported_reason(AutoConfig.for_model(model_type)) is None


def test_left_over_layers_go_to_the_inner_stages():
    assert [len(stage) for stage in layers_by_stage(61, Parallelism(pipeline=4))] == [15, 16, 15, 15]
    assert [len(stage) for stage in layers_by_stage(63, Parallelism(pipeline=4))] == [16, 16, 16, 15]


@given(st.integers(2, 16), st.integers(1, 4), st.integers(0, 99))
def test_stages_hold_each_layer_once_and_ranks_differ_by_one_at_most(pipeline, virtual_stages, more_layers):
    num_layers = pipeline * virtual_stages + more_layers
    stages = layers_by_stage(num_layers, Parallelism(pipeline=pipeline, virtualStages=virtual_stages))
    assert [layer for stage in stages for layer in stage] == list(range(num_layers))
    assert all(stages)
    layers_by_rank = [sum(map(len, stages[rank::pipeline])) for rank in range(pipeline)]
    assert max(layers_by_rank) - min(layers_by_rank) <= 1
