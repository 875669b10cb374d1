"""Engines keep the base weights, and apply the adapter that a sync sends them. In float32, nothing else can differ."""

from functools import partial

import pytest
import torch

from nrl_trainer.actors.calls import gather
from nrl_trainer.engines import lora_support
from nrl_trainer.samples import Request, Sample
from tests.support.common import spec, tiny_model
from tests.support.trainer import naive, probes, vision_models
from tests.support.trainer.batches import TEMPERATURE, groups, samples
from tests.support.trainer.models import MODELS
from tests.support.trainer.world import GPUS, generate, pods

pytestmark = pytest.mark.parity
slow = partial(pytest.param, marks=pytest.mark.slow)
LORA = {"rank": 3, "alpha": 5}
PROMPT = [3 + position % 40 for position in range(70)]  # It fills two of vLLM's blocks, so the prefix cache is in use.
REQUESTS = [Request(PROMPT, seed) for seed in range(6)]
SOME_LAYERS = ["v_proj", "layers.1.mlp.up_proj"]  # vLLM fuses each with layers that have no adapter.
OTHER_FAMILIES = {
    "mixtral": {"num_local_experts": 4, "intermediate_size": 64},
    "gemma": {},
    "gemma3_text": {},
    "granite": {},
    "phi3": {},
    "olmo2": {},
    "olmo3": {},
    "smollm3": {},
}


def trainer_for(world, path, ranks=1, lora=LORA, method="ipc", **rollout):
    width = rollout.get("tensorParallel", 1)
    cluster = {} if method == "ipc" else {"rollout": {"gpus": width} if GPUS else pods(1)}
    rollout["weightSync"] = {"method": method, "bucketSize": "0.004Mi"}
    return world.trainer(
        path, ranks, model={"lora": lora}, rollout=rollout, cluster=cluster, training={"learningRate": 0.02}
    )


def sample(rollouts):
    (completions,) = generate(rollouts, [REQUESTS])
    return completions


def largest_gap(trainer, completions):
    recomputed = trainer.train_group.compute_logprobs(
        [Sample(PROMPT, completion) for completion in completions], "policy"
    )
    gaps = [
        torch.tensor(logprobs) - torch.tensor(completion.logprobs)
        for logprobs, completion in zip(recomputed, completions, strict=True)
    ]
    return torch.cat(gaps).abs().max().item()


def follow_two_updates(trainer, rollouts, weights):
    for version in (1, 2):
        trainer.learn(samples(groups(version)))
        weights.update_engines(rollouts.engines, version)
        completions = sample(rollouts)
        weights.offload_engines(rollouts.engines)
        assert largest_gap(trainer, completions) < 1e-4
    trainer.learn(samples(groups()))
    assert largest_gap(trainer, completions) > 0.05  # So a missed update would have shown.


def sent_names(weights):
    return {name for bucket in weights.buckets for name in bucket.shapes}


CASES = [
    pytest.param("llama", 2, None, "transformers", 1, "ipc"),
    slow("llama", 2, None, "vllm", 1, "broadcast"),
    slow("qwen2", 2, SOME_LAYERS, "transformers", 1, "broadcast"),
    slow("qwen2", 2, None, "vllm", 2, "broadcast"),
    slow("qwen3_moe", 1, None, "transformers", 1, "checkpoint"),
    slow("qwen3_moe", 1, None, "vllm", 1, "ipc"),
    slow("some-experts", 1, None, "vllm", 2, "ipc"),
    slow("mistral", 1, SOME_LAYERS, "vllm", 1, "checkpoint"),
    slow("one-key-head", 1, SOME_LAYERS, "vllm", 2, "checkpoint"),
]


@pytest.mark.parametrize(("name", "ranks", "targets", "engine", "width", "method"), CASES)
def test_a_sync_sends_the_whole_adapter_and_nothing_else(
    world, model, tmp_path, name, ranks, targets, engine, width, method
):
    lora = LORA | {"targets": targets}
    trainer = trainer_for(world, model(name), ranks, lora, method, engine=engine, tensorParallel=width)
    with trainer.engines(tmp_path) as (rollouts, weights):
        assert sent_names(weights) == trainer.whole().keys()
        follow_two_updates(trainer, rollouts, weights)
        weights.buckets = weights.buckets[:-1]
        with pytest.raises(Exception, match="the weight update missed"):
            weights.update_engines(rollouts.engines, version=3)


@pytest.mark.slow
@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_vllm_applies_the_adapter_in_other_families(world, tmp_path, family):
    trainer = trainer_for(world, tiny_model(tmp_path / "model", family, **OTHER_FAMILIES[family]))
    with trainer.engines(tmp_path) as (rollouts, weights):
        assert sent_names(weights) == trainer.whole().keys()
        follow_two_updates(trainer, rollouts, weights)


def test_each_family_that_gets_the_adapter_has_a_tiny_model():
    on_vllm = {MODELS[case.values[0]][0] for case in CASES if "vllm" in case.values}
    tested = on_vllm | {*OTHER_FAMILIES, *vision_models.DENSE_FAMILIES}
    assert set(lora_support.VLLM_FAMILIES) == tested


@pytest.mark.slow
@pytest.mark.parametrize(("family", "rank"), [("gpt2", 3), ("llama", 513)])
def test_what_vllm_cannot_adapt_is_sent_merged(world, tmp_path, family, rank):
    path = tiny_model(tmp_path / "model", family, num_key_value_heads=2)
    trainer = trainer_for(world, path, lora={"rank": rank, "alpha": 32})
    with trainer.engines(tmp_path) as (rollouts, weights):
        assert sent_names(weights) == naive.stored(path).keys()
        follow_two_updates(trainer, rollouts, weights)


@pytest.mark.parametrize("engine", [slow("transformers"), slow("vllm")])
def test_completions_in_flight_go_on_with_the_first_adapter(world, model, tmp_path, engine):
    trainer = trainer_for(world, model("llama"), method="broadcast", engine=engine, maxStaleness=1, maxNewTokens=40)
    trainer.learn(samples(groups()))
    with trainer.engines(tmp_path) as (rollouts, weights):
        gather([rollouts.engines[0].__ray_call__.remote(probes.submit_and_pause, REQUESTS, 3)])
        weights.update_engines(rollouts.engines, version=1)
        (completions,) = gather([rollouts.engines[0].__ray_call__.remote(probes.finish_paused_batch)])
    longest = max(completions, key=lambda completion: len(completion.tokens))
    base = naive.logprobs(naive.load(model("llama")), PROMPT, longest.tokens, TEMPERATURE)
    gaps = (base - torch.tensor(longest.logprobs)).abs()
    assert gaps[:2].max() < 1e-4
    assert gaps[5:].mean() > 0.05
    assert longest.weight_version == 0


ON_A_GPU = {"cluster": {"trainer": {"gpus": 1}}}


@pytest.mark.parametrize(
    ("changes", "model_type", "precision", "expected"),
    [
        (ON_A_GPU, "llama", "bfloat16", True),
        (ON_A_GPU, "llama", "float32", False),
        (ON_A_GPU | {"rollout": {"engine": "transformers"}}, "gpt2", "float32", True),
        ({"cluster": {"trainer": {"gpus": 1}, "rollout": {"gpus": 0}}}, "llama", "float32", True),
        ({}, "deepseek_v3", "bfloat16", False),
        ({"model": {"lora": {"rank": 512}}}, "llama", "bfloat16", True),
        ({"model": {"lora": {"rank": 513}}}, "llama", "bfloat16", False),
        ({"rollout": {"engineArgs": {"enable_lora": False}}}, "llama", "bfloat16", False),
        ({"rollout": {"engineArgs": {"load_format": "dummy"}}}, "llama", "bfloat16", False),
        ({"rollout": {"engineArgs": {"load_format": "auto", "max_num_seqs": 4}}}, "llama", "bfloat16", True),
    ],
)
def test_when_the_engines_take_the_adapter(changes, model_type, precision, expected):
    run = spec({"model": {"lora": {}}}, **changes)
    assert lora_support.takes_adapter(run, model_type, precision) == expected
