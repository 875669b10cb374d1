"""The arithmetic is held against the tensors of our real backends. What a GPU adds to them has not been measured."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig

from nrl_api.errors import UserError
from nrl_operator.manifests.merge import merge
from nrl_trainer.backends import optimizer_state
from nrl_trainer.models.pretrained import build_meta_model
from nrl_trainer.preflight import gpu_footprint, gpu_memory, gpus
from nrl_trainer.preflight.gpus import GIB, Gpu
from nrl_trainer.preflight.model_shape import ModelShape
from tests.support.common import spec
from tests.support.trainer.world import label

# The sizes of Qwen3-8B.
CONFIG = AutoConfig.for_model(
    "qwen3", hidden_size=4096, intermediate_size=12288, num_hidden_layers=36, num_key_value_heads=8, vocab_size=151936
)
SHAPE = ModelShape.of(build_meta_model(CONFIG), 1536)


def verdict(gib, **changes):
    gpu = Gpu("the card", gib * GIB) if gib else None
    try:
        gpu_memory.require_fit(spec(**changes), CONFIG, SHAPE, {"trainer": gpu, "rollout": gpu})
    except UserError as error:
        return error.problems
    return ()


def on(count, **other_roles):
    return {"cluster": {"trainer": {"gpus": count}, **other_roles}}


@pytest.mark.parametrize(
    ("name", "gib"),
    [
        ("NVIDIA-H100-80GB-HBM3", 80),
        ("NVIDIA-A100-SXM4-40GB-MIG-1g.5gb", 5),
        ("Tesla-T4-SHARED", 16),
        ("NVIDIA-L40S", 48),
        ("NVIDIA-A10", 24),
        ("NVIDIA-H200-MIG-1g.18gb", 18),
        ("A100", None),
        ("NVIDIA-GB200", None),
        ("NVIDIA-RTX-A4000", None),
    ],
)
def test_a_label_gives_a_size_only_if_it_is_certain(name, gib):
    assert gpus.from_label(name) == (Gpu(name, gib * GIB) if gib else None)


def test_what_cannot_fit_is_refused_with_numbers():
    assert round(SHAPE.parameters / 1e9, 2) == 8.19
    (problem,) = verdict(80, **on(1))
    assert re.fullmatch(
        r"spec.cluster.trainer: the trainer needs at least 122.1 GiB of each GPU, and probably [\d.]+ GiB, "
        r"but the card has 80.0 GiB; set cluster.trainer.gpus=4 \([\d.]+ GiB\), or .*",
        problem,
    )


def test_what_probably_will_not_fit_is_only_warned_of(caplog):
    assert verdict(80, **on(8)) == ()
    assert caplog.text == ""
    assert verdict(80, **on(8), training={"maxTokensPerDevice": 32768}) == ()
    assert "set training.recomputeActivations=true (" in caplog.text


def test_an_unknown_gpu_gets_only_the_estimate(caplog):
    caplog.set_level("INFO")
    assert verdict(None, **on(1)) == ()
    assert "the trainer needs at least 122.1 GiB" in caplog.text


def test_an_engine_is_held_to_its_share():
    disaggregated = on(0, rollout={"gpus": 1})
    (problem,) = verdict(16, **disaggregated)
    assert "an engine needs at least 15.3 GiB" in problem
    assert "may use 13.6 GiB; set cluster.rollout.gpus=2 rollout.tensorParallel=2 (" in problem
    for arguments in ({"gpu_memory_utilization": 0.99}, {"cpu_offload_gb": 8}):
        assert verdict(16, **disaggregated, rollout={"engineArgs": arguments}) == ()


@settings(max_examples=8)
@given(st.sampled_from([16, 24, 48, 80]), st.sampled_from([1, 2, 8]), st.sampled_from(["fsdp", "megatron"]))
def test_each_way_out_ends_the_refusal(gib, count, backend):
    base = on(count) | {"training": {"backend": backend}}
    for problem in verdict(gib, **base):
        subject = problem.partition(" needs")[0]
        ways = re.findall(r"((?: \S+=\S+)+) \(", problem)
        assert ways or problem.endswith("use larger GPUs or a smaller model")
        for way in ways:
            changed = base
            for path, text in (setting.split("=") for setting in way.split()):
                value = {"true": True}.get(text) or (float(text) if "." in text else int(text))
                for key in reversed(path.split(".")):
                    value = {key: value}
                changed = merge(changed, value)
            assert not [line for line in verdict(gib, **changed) if line.startswith(subject)]


@pytest.mark.parity
@pytest.mark.parametrize(
    ("backend", "layout", "dtype"),
    [
        ("fsdp", {}, "bfloat16"),
        ("megatron", {}, "float32"),
        ("megatron", {"tensor": 2}, "bfloat16"),
        ("megatron", {"pipeline": 2}, "bfloat16"),
        ("megatron", {"expert": 2}, "bfloat16"),
    ],
    ids=label,
)
def test_the_least_is_what_the_fullest_rank_really_holds(world, model, backend, layout, dtype):
    """They differ only by the padding of Megatron's vocabulary and buffers."""

    def held(rank):
        for optimizer in rank.model_state.policy.optimizers:
            optimizer_state.allocate(optimizer)
        memory_tensors = rank.model_state.policy.memory()
        storages = [
            tensor.untyped_storage()
            for tensor in (*memory_tensors.weights, *memory_tensors.moments, *memory_tensors.scratch)
        ]
        # FSDP's gradient comes with each step.
        gradient = 0 if memory_tensors.scratch else sum(weight.nbytes for weight in memory_tensors.weights)
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()) + gradient

    path = model("qwen3_moe")
    trainer = world.trainer(path, 2, backend, layout, model={"dtype": dtype})
    least = gpu_footprint.trainer_need(
        trainer.spec, ModelShape.of(build_meta_model(AutoConfig.from_pretrained(path)), 128)
    ).least
    assert least <= max(trainer.each(held)) < 1.06 * least


@pytest.mark.parametrize(
    ("rank", "engine", "room"), [(16, "vllm", 16), (20, "vllm", 32), (20, "transformers", 20), (600, "vllm", 0)]
)
def test_an_engine_holds_the_adapter_beside_the_base_weights(rank, engine, room):
    """vLLM pads the rank, and gets the largest adapters merged."""
    lora = {"rank": rank, "targets": ["o_proj"]}
    without, with_lora = (spec(on(1), model={"lora": adapter}, rollout={"engine": engine}) for adapter in (None, lora))
    added = gpu_footprint.engine_need(with_lora, SHAPE).least - gpu_footprint.engine_need(without, SHAPE).least
    assert added == 2 * 36 * room * (4096 + 4096)


def test_a_critic_counts_by_its_own_size():
    small = replace(
        SHAPE,
        dense_per_layer=SHAPE.dense_per_layer[:2],
        experts_per_layer=SHAPE.experts_per_layer[:2],
        outside_layers=0,
    )
    policy = {"model": {"lora": {}}} | on(1)
    alone = gpu_footprint.trainer_need(spec(**policy), SHAPE).least
    with_critic = gpu_footprint.trainer_need(
        spec(**policy, algorithm={"name": "ppo"}), replace(SHAPE, critic=small)
    ).least
    assert with_critic == alone + 16 * small.parameters
