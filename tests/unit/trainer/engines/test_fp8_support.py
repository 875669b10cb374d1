"""Which runs may have FP8 rollouts, and how much memory their engines then need."""

import re

import pytest
from transformers import AutoConfig

from nrl_trainer.models.pretrained import build_meta_model
from nrl_trainer.preflight import gpu_footprint, parallelism
from nrl_trainer.preflight.model_shape import ModelShape
from tests.support.common import spec

EXPERTS = {"moe_intermediate_size": 768, "intermediate_size": 100, "num_hidden_layers": 4}


def run(quantization="fp8", **rollout):
    return spec(rollout={"engine": "vllm", "quantization": quantization} | rollout, cluster={"trainer": {"gpus": 8}})


@pytest.mark.parametrize(
    ("model_type", "settings", "tensor_parallel", "words"),
    [
        ("gpt_oss", {}, 1, "quantization: fp8 works for llama, .* and this model is gpt_oss"),
        ("llama", {"intermediate_size": 1000}, 1, "the model's intermediate_size is 1000"),
        ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0]}, 1, "the model's intermediate_size is 100;"),
        ("qwen3_moe", EXPERTS, 4, "tensorParallel: 4 would split this model's fp8 blocks of 128; it may be 1 or 2"),
    ],
)
def test_a_model_that_cannot_be_updated_in_fp8_is_refused(model_type, settings, tensor_parallel, words):
    config = AutoConfig.for_model(model_type, **settings)
    (problem,) = parallelism.model_problems(run(tensorParallel=tensor_parallel), config)
    assert re.search(words, problem)
    assert parallelism.model_problems(run(None, tensorParallel=tensor_parallel), config) == []


def test_a_width_that_no_layer_has_does_not_count():
    assert parallelism.model_problems(run(tensorParallel=2), AutoConfig.for_model("qwen3_moe", **EXPERTS)) == []


def test_the_estimate_halves_the_layers_and_adds_one_layer_to_a_sync():
    shape = ModelShape.of(build_meta_model(AutoConfig.for_model("llama", num_hidden_layers=4)), 1024)
    layer = shape.dense_per_layer[0]
    plain = gpu_footprint.engine_need(run(None), shape)
    fp8 = gpu_footprint.engine_need(run(), shape)
    assert plain.least - fp8.least == 4 * layer

    def transient_bytes(run_spec):
        need = gpu_footprint.sync_need(run_spec, shape)
        return need.likely - need.least

    assert transient_bytes(run()) - transient_bytes(run(None)) >= 2 * layer
