"""vLLM's GPU model runner generates, sleeps and takes new weights, and is held against transformers in float32.

The engine has a process of its own, as in a run. The test's process is the trainer, and shares a buffer by CUDA IPC.
"""

import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from nrl_api.spec.rollout import Rollout
from nrl_trainer.engines.protocol import EngineConfig
from nrl_trainer.engines.vllm.engine import VllmEngine
from nrl_trainer.samples import Request
from nrl_trainer.weights import buckets
from nrl_trainer.weights.receiver import BucketSource
from nrl_trainer.weights.shared_memory import SharedBuffer
from tests.support.trainer import models, naive

# Mistral is there for its sliding window.
MODELS = ["qwen2", pytest.param("qwen3_moe", marks=pytest.mark.slow), pytest.param("mistral", marks=pytest.mark.slow)]
BFLOAT16_ERROR = 0.04  # bfloat16 has steps of 0.016 among these models' largest logits, before the temperature.
TEMPERATURE = 0.7
# The long prompt fills several blocks of the cache, so its later requests find it in the prefix cache.
PROMPTS = [[3 + position % 40 for position in range(length)] for length in (70, 5)]
SAMPLED = [Request(prompt, seed) for prompt in PROMPTS for seed in range(3)]
GREEDY = [replace(request, temperature=0) for request in SAMPLED[::3]]

# These run in the engine's process.

_engine = None


def start_engine(config):
    global _engine
    _engine = VllmEngine(config)


def call_engine(method, *arguments):
    getattr(_engine, method)(*arguments)


def generate(requests):
    _engine.add_requests({str(index): request for index, request in enumerate(requests)})
    completions = {}
    while len(completions) < len(requests):
        completions |= _engine.step()
    return [completions[str(index)] for index in range(len(requests))]


def share_of_nan_weights():
    (weights,) = _engine._llm.apply_model(lambda model: torch.nn.utils.parameters_to_vector(model.parameters()))
    return weights.isnan().float().mean().item()


def model_runner():
    (name,) = _engine._llm.collective_rpc(lambda worker: type(worker.model_runner).__module__)
    return name


# These run in the test's.


def perturbed_copy(path, folder):
    """The model as if training had changed every weight."""
    shutil.copytree(path, folder)
    noise = torch.Generator().manual_seed(1)
    weights = dict(sorted(naive.stored(path).items()))
    for name, weight in weights.items():
        weights[name] = weight + 0.05 * torch.randn(weight.shape, generator=noise)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def send_weights(run, path, version):
    weights = naive.stored(path)
    plan = buckets.plan_buckets(
        {name: tuple(weight.shape) for name, weight in weights.items()}, torch.bfloat16, limit=2**16
    )
    buffer = SharedBuffer(max(bucket.size for bucket in plan), torch.device("cuda", 0))
    run(call_engine, "start_update")
    for bucket in plan:
        for name, target in bucket.weights(buffer.tensor).items():
            target.copy_(weights[name])
        run(call_engine, "update_weights", [BucketSource(bucket, buffer.handle())])
    run(call_engine, "finish_update", version)


def used_share_of_the_gpu():
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    return 1 - free_bytes / total_bytes


@pytest.fixture(scope="module", params=MODELS)
def observed(request, tmp_path_factory):
    """What one engine did with the pretrained weights, after a sleep with new ones, and with the pretrained again."""
    folder = tmp_path_factory.mktemp("vllm")
    pretrained = models.build(folder, request.param)
    observed = SimpleNamespace(pretrained=pretrained, trained=perturbed_copy(pretrained, folder / "trained"))
    config = EngineConfig(
        model_path=str(pretrained),
        precision="bfloat16",
        gpu=True,
        sleeps=True,
        rollout=Rollout(temperature=TEMPERATURE, maxNewTokens=6),
        max_length=128,
        stop_tokens=[1],
        requests_per_step=len(SAMPLED),
        group_by_group=False,
        reports_routes=request.param == "qwen3_moe",
    )
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:

        def run(function, *arguments):
            return process.submit(function, *arguments).result()

        run(start_engine, config)
        observed.model_runner = run(model_runner)
        observed.sampled = run(generate, SAMPLED)
        observed.greedy = run(generate, GREEDY)
        observed.used_at_first = used_share_of_the_gpu()

        run(call_engine, "sleep")
        observed.used_asleep = used_share_of_the_gpu()
        run(call_engine, "wake", "weights")
        observed.used_without_cache = used_share_of_the_gpu()
        observed.nan_share_when_woken = run(share_of_nan_weights)
        send_weights(run, observed.trained, version=1)
        run(call_engine, "wake", "kv_cache")
        observed.used_awake = used_share_of_the_gpu()
        observed.sampled_after_sleep = run(generate, SAMPLED)

        send_weights(run, pretrained, version=2)
        observed.sampled_after_undoing = run(generate, SAMPLED)
    return observed


def logprob_error(path, completions):
    """The mean distance of the sampled tokens' log-probs from those that transformers gives them."""
    model = naive.load(path)
    errors = []
    for request, completion in zip(SAMPLED, completions, strict=True):
        expected = naive.logprobs(model, request.prompt, completion.tokens, TEMPERATURE)
        errors.append(expected - torch.tensor(completion.logprobs))
    return torch.cat(errors).abs().mean().item()


def test_it_takes_the_model_runner_that_a_gpu_takes(observed):
    assert observed.model_runner == "vllm.v1.worker.gpu.model_runner"


def test_greedy_tokens_are_the_likeliest_by_transformers(observed):
    """Of two tokens that bfloat16 cannot tell apart, either may come."""
    model = naive.load(observed.pretrained)
    for request, completion in zip(GREEDY, observed.greedy, strict=True):
        logits = naive.logits(model, request.prompt, completion.tokens)
        chosen = logits[range(len(logits)), completion.tokens]
        torch.testing.assert_close(chosen, logits.amax(dim=-1), rtol=0, atol=BFLOAT16_ERROR)


def test_sampled_logprobs_match_transformers(observed):
    assert logprob_error(observed.pretrained, observed.sampled) < BFLOAT16_ERROR


def test_each_seed_gives_another_completion(observed):
    assert len({tuple(completion.tokens) for completion in observed.sampled}) == len(SAMPLED)


def test_sleep_frees_the_gpu_until_the_cache_wakes(observed):
    assert observed.used_at_first > 0.5
    assert observed.used_asleep < 0.01
    assert observed.used_without_cache < 0.01
    assert observed.used_awake == pytest.approx(observed.used_at_first, abs=0.01)


def test_after_a_sleep_and_an_update_it_generates_with_the_new_weights(observed):
    assert observed.nan_share_when_woken == 1
    assert logprob_error(observed.trained, observed.sampled_after_sleep) < BFLOAT16_ERROR
    assert logprob_error(observed.pretrained, observed.sampled_after_sleep) > 10 * BFLOAT16_ERROR
    assert {completion.weight_version for completion in observed.sampled_after_sleep} == {1}


def test_an_update_while_awake_leaves_nothing_of_the_weights_before(observed):
    """The prefix cache still holds the same prompts as the other weights computed them."""
    assert observed.sampled_after_undoing == [replace(completion, weight_version=2) for completion in observed.sampled]


def test_a_mixture_of_experts_reports_the_route_of_each_token(observed):
    """That includes the tokens that came from the prefix cache. Rounding changes a few choices."""
    for path, completions in (
        (observed.pretrained, observed.sampled),
        (observed.trained, observed.sampled_after_sleep),
    ):
        stock = naive.load(path)
        if stock.config.model_type != "qwen3_moe":
            assert {completion.routes for completion in completions} == {None}
            continue
        for request, completion in zip(SAMPLED, completions, strict=True):
            inputs = torch.tensor([[*request.prompt, *completion.tokens[:-1]]])
            router_logits = torch.stack(stock(inputs, output_router_logits=True).router_logits, dim=1)
            expected = router_logits.topk(2).indices.sort().values
            reported = torch.frombuffer(bytearray(completion.routes.data), dtype=torch.uint8).view(expected.shape)
            assert (reported.sort().values == expected).all(-1).float().mean() > 0.8
