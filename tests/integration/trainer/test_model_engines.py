"""vLLM follows the trainer, for the types of model that need more of it than Llama does."""

import pytest
import torch

from nrl_trainer.samples import Request, Sample
from tests.support.trainer import model_types
from tests.support.trainer.batches import groups, samples
from tests.support.trainer.world import GPUS, generate, pods

pytestmark = [pytest.mark.parity, pytest.mark.slow]

PROMPTS = [[3 + index % 40 for index in range(length)] for length in (70, 5, 1)]
GROUPS = [[Request(prompt, seed) for seed in range(4)] for prompt in PROMPTS]
CHUNKED_PREFILL = {"max_num_batched_tokens": 64, "max_num_seqs": 16}
# vLLM takes Llama 4 only with one expert for a token, and with chunks of whole blocks of its cache.
_LLAMA4 = {"num_experts_per_tok": 1, "attention_chunk_size": 32}
# Cohere's usual factor would leave so little of an update that stale weights could pass.
OVERRIDES = {"llama4": {"text_config": _LLAMA4}, "llama4_text": _LLAMA4, "cohere2": {"logit_scale": 1.0}}


def assert_the_engine_follows(trainer, folder):
    requests = [request for group in GROUPS for request in group]
    with trainer.engines(folder) as (rollouts, weights):
        for version in range(2):
            weights.update_engines(rollouts.engines, version)
            completions = [completion for group in generate(rollouts, GROUPS) for completion in group]
            weights.offload_engines(rollouts.engines)
            batch = [
                Sample(request.prompt, completion) for request, completion in zip(requests, completions, strict=True)
            ]
            from_engine = [completion.logprobs for completion in completions]
            from_trainer = trainer.train_group.compute_logprobs(batch, "policy")
            torch.testing.assert_close(from_engine, from_trainer, rtol=0, atol=2e-4)
            trainer.learn(samples(groups()))
    assert trainer.train_group.compute_logprobs(batch, "policy")[0] != pytest.approx(from_engine[0], abs=0.05)


@pytest.mark.parametrize("model_type", model_types.VLLM_BESIDE_A_TRAINER)
def test_logprobs_match_the_trainers_after_an_update(world, tmp_path, model_type):
    arguments = {} if model_type == "glm4_moe_lite" else CHUNKED_PREFILL  # On a CPU, MLA reads a prompt whole.
    path = model_types.build(tmp_path, model_type)
    rollout = {"engine": "vllm", "engineArgs": arguments}
    model = {"configOverrides": OVERRIDES.get(model_type)}
    trainer = world.trainer(path, model=model, rollout=rollout, training={"learningRate": 0.01})
    assert_the_engine_follows(trainer, tmp_path / "sync")


@pytest.mark.parametrize(("model_type", "method"), [("gpt_oss", "ipc"), ("qwen3_next", "broadcast")])
def test_an_engine_of_two_workers_follows_too(world, tmp_path, model_type, method):
    changes = {"rollout": {"engine": "vllm", "tensorParallel": 2, "weightSync": {"method": method}}}
    if method != "ipc":
        changes["cluster"] = {"rollout": {"gpus": 2} if GPUS else pods(1)}
    trainer = world.trainer(model_types.build(tmp_path, model_type), 2, training={"learningRate": 0.01}, **changes)
    assert_the_engine_follows(trainer, tmp_path / "sync")
