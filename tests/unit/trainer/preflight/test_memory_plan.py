"""How a run divides its GPUs' memory."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig

from bench.gpu.benchmarks.shapes import SHAPES
from nrl_trainer.backends.protocol import MemoryPlan
from nrl_trainer.models.pretrained import build_meta_model
from nrl_trainer.preflight import gpu_footprint, memory_plan
from nrl_trainer.preflight.gpus import GIB
from nrl_trainer.preflight.model_shape import ModelShape
from tests.support.common import spec

H100 = 79 * GIB
SMALL = ModelShape.of(build_meta_model(AutoConfig.for_model(**SHAPES["qwen2.5-1.5b"])), 1536)
_QWEN3_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
LARGE = ModelShape.of(build_meta_model(AutoConfig.for_model("qwen3", **_QWEN3_8B)), 1536)
WITH_REFERENCE = {"algorithm": {"kl": {"coefficient": 0.01}}}


def run(gpus=1, pods=1, **changes):
    return spec({"cluster": {"trainer": {"gpus": gpus, "replicas": pods}}}, **changes)


def test_the_readmes_manifest_is_never_offloaded_on_an_h100():
    plan = memory_plan.for_gpus(run(), SMALL, H100)
    assert not plan.offloads
    assert 0.3 < plan.engine_share < 0.6
    assert plan.trainer == MemoryPlan(keeps_gathered=True, keeps_gradient=True)


@pytest.mark.parametrize(
    ("changes", "gpu_bytes"),
    [
        ({}, 40 * GIB),
        ({"training": {"offload": True}}, H100),
        ({"rollout": {"engineArgs": {"gpu_memory_utilization": 0.7}}}, H100),
        ({"rollout": {"engineArgs": {"kv_cache_memory_bytes": 40 * GIB}}}, H100),
        ({"training": {"batchSize": 512, "maxTokensPerDevice": 12288}}, H100),
    ],
    ids=["a small GPU", "asked for", "the engine's share", "the engine's cache", "too little left for the cache"],
)
def test_it_is_offloaded_where_both_do_not_fit(changes, gpu_bytes):
    plan = memory_plan.for_gpus(run(**changes), SMALL, gpu_bytes)
    assert plan.offloads
    assert plan.engine_share is None


def test_a_reference_stays_on_the_gpu_only_beside_a_resident_trainer():
    assert memory_plan.for_gpus(run(**WITH_REFERENCE), SMALL, H100).trainer.reference_on_device
    assert not memory_plan.for_gpus(run(**WITH_REFERENCE), SMALL, 40 * GIB).trainer.reference_on_device


@pytest.mark.parametrize(("gpu_gib", "replicas"), [(79, 4), (56, 2), (40, 1)])
def test_a_model_is_sharded_over_as_few_pods_as_hold_it(gpu_gib, replicas):
    disaggregated = run(8, 4, cluster={"rollout": {"gpus": 8}})
    assert memory_plan.for_gpus(disaggregated, LARGE, gpu_gib * GIB).trainer.replicas == replicas


@given(
    st.sampled_from([SMALL, LARGE]),
    st.sampled_from([1, 2, 8]),
    st.integers(1, 6),
    st.integers(16, 192),
    st.sampled_from([{}, WITH_REFERENCE, {"algorithm": {"name": "ppo"}}, {"model": {"lora": {}}}]),
)
def test_a_plan_takes_more_than_the_least_only_where_that_fits(shape, gpus, pods, gpu_gib, changes):
    run_spec = run(gpus, pods, training={"batchSize": 64}, **changes)
    plan = memory_plan.for_gpus(run_spec, shape, gpu_gib * GIB)
    trainer = gpu_footprint.trainer_need(run_spec, shape, plan.trainer).likely
    assert pods % plan.trainer.replicas == 0
    if plan.offloads:
        assert plan.trainer == MemoryPlan() or trainer < gpu_gib * GIB
    else:
        assert trainer + plan.engine_share * gpu_gib * GIB < gpu_gib * GIB
        assert plan.engine_share * gpu_gib * GIB > gpu_footprint.engine_need(run_spec, shape).likely
