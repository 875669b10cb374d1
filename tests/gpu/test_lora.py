"""An engine with an adapter alternates with the trainer on one GPU. Its sleep loses all of its weights."""

import pytest
import torch

from nrl_trainer.samples import Request, Sample
from tests.support.trainer import quantized
from tests.support.trainer.batches import groups, samples
from tests.support.trainer.world import generate

BFLOAT16_ERROR = 0.04  # bfloat16 has steps of 0.016 among these models' largest logits, before the temperature.
PROMPT = [3 + position % 40 for position in range(20)]


def mean_gap(trainer, completions):
    recomputed = trainer.train_group.compute_logprobs(
        [Sample(PROMPT, completion) for completion in completions], "policy"
    )
    gaps = [
        torch.tensor(logprobs) - torch.tensor(completion.logprobs)
        for logprobs, completion in zip(recomputed, completions, strict=True)
    ]
    return torch.cat(gaps).abs().mean().item()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rollout", "sends_adapter"),
    [
        pytest.param("llama", {"engine": "transformers"}, True, id="transformers"),
        pytest.param("llama", {}, True, id="vllm"),
        pytest.param("qwen3_moe", {}, True, id="vllm-moe"),
        pytest.param("llama-fp8", {}, True, id="vllm-quantized-files"),
        pytest.param("llama", {"engineArgs": {"enable_lora": False}}, False, id="vllm-merged"),
    ],
)
def test_after_each_wake_it_samples_from_the_trainers_policy(world, model, tmp_path, name, rollout, sends_adapter):
    path = quantized.fp8_copy(model("llama"), tmp_path / name) if name == "llama-fp8" else model(name)
    trainer = world.trainer(
        path,
        model={"dtype": "bfloat16", "lora": {"rank": 4}},
        training={"learningRate": 0.01},
        rollout=rollout | {"maxNewTokens": 4},
    )
    with trainer.engines(tmp_path) as (rollouts, weights):
        assert weights.offloads
        assert {"lora_" in weight for bucket in weights.buckets for weight in bucket.shapes} == {sends_adapter}
        for version in (1, 2):
            trainer.learn(samples(groups(version)))
            weights.update_engines(rollouts.engines, version)
            (completions,) = generate(rollouts, [[Request(PROMPT, seed) for seed in range(3)]])
            weights.offload_engines(rollouts.engines)
            assert mean_gap(trainer, completions) < BFLOAT16_ERROR
    trainer.learn(samples(groups()))
    assert mean_gap(trainer, completions) > 3 * BFLOAT16_ERROR  # So a missed update would have shown.
