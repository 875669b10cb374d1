"""Real engines, brought up to date from a sharded trainer."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from nrl_trainer.actors.calls import gather
from nrl_trainer.engines.vllm.cpu import kernels
from nrl_trainer.samples import Request
from tests.support.trainer import naive, probes
from tests.support.trainer.batches import TEMPERATURE, groups, samples, training_sample
from tests.support.trainer.world import GPUS, STOPS, generate, label, pods

pytestmark = pytest.mark.parity

# Longer than two of vLLM's blocks, so that the prefix cache is in use.
PROMPTS = [[3 + at % 40 for at in range(length)] for length in (70, 5)]
GROUPS = [[Request(prompt, seed) for seed in range(12)] for prompt in PROMPTS]
REQUESTS = [request for group in GROUPS for request in group]


def case(name, ranks, backend, layout, engine, width, method, *, slow=True):
    """Engines share the trainer's devices for `ipc`, and otherwise there is one of them."""
    changes = {"rollout": {"engine": engine, "tensorParallel": width, "weightSync": {"method": method}}}
    if engine == "vllm":
        changes["rollout"]["engineArgs"] = {"max_num_seqs": 20}
    if method != "ipc":
        changes["cluster"] = {"rollout": {"gpus": width} if GPUS else pods(1)}
    words = f"{name}-{backend}{ranks}-{label(layout)}-{engine}{width}-{method}"
    return pytest.param((name, ranks, backend, layout, changes), id=words, marks=[pytest.mark.slow] * slow)


CASES = [
    case("llama", 2, "megatron", {"tensor": 2}, "vllm", 1, "broadcast", slow=False),
    case("qwen3_moe", 2, "megatron", {"expert": 2}, "vllm", 2, "broadcast"),
    case("qwen3_moe", 2, "fsdp", {}, "transformers", 1, "ipc", slow=False),
    case("llama", 1, "fsdp", {}, "vllm", 1, "ipc"),
    case("qwen3_moe", 1, "megatron", {}, "vllm", 1, "ipc"),
    case("qwen2", 2, "megatron", {"pipeline": 2}, "vllm", 2, "ipc"),
    case("qwen3", 2, "megatron", {}, "vllm", 1, "checkpoint"),
    case("llama-yarn", 4, "megatron", {"tensor": 2, "pipeline": 2}, "vllm", 1, "broadcast"),
    case("one-key-head", 2, "megatron", {"pipeline": 2}, "vllm", 2, "checkpoint"),
    case("mistral", 2, "fsdp", {"context": 2}, "vllm", 1, "broadcast"),
    case("llama", 2, "megatron", {"pipeline": 2}, "transformers", 1, "broadcast"),
    case("mistral", 1, "fsdp", {}, "transformers", 1, "checkpoint"),
]


@pytest.fixture(scope="module", params=CASES)
def seen(request, world, model, tmp_path_factory):
    name, ranks, backend, layout, changes = request.param
    folder = tmp_path_factory.mktemp("engine")
    path = shutil.copytree(model(name), folder / "model")
    # Sampling settings that a model ships must not narrow the distribution.
    (path / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 2, "repetition_penalty": 2.0}))
    trainer = world.trainer(path, ranks, backend, layout, training={"learningRate": 0.01}, **changes)
    seen = SimpleNamespace(path=path, spec=trainer.spec)

    def gap(completions):
        batch = [
            training_sample(request.prompt, completion, 1)
            for request, completion in zip(REQUESTS, completions, strict=True)
        ]
        return trainer.learn(batch).means["logprobGap"]

    with trainer.engines(folder / "sync") as (rollouts, weights):

        def sample(batch):
            return [completion for completions in generate(rollouts, batch) for completion in completions]

        weights.update_engines(rollouts.engines, version=0)
        seen.before = sample(GROUPS)
        weights.offload_engines(rollouts.engines)
        trainer.learn(samples(groups()))
        weights.update_engines(rollouts.engines, version=1)
        seen.greedy = sample([[replace(original, temperature=0, max_tokens=5) for original in GROUPS[1][:2]]])
        whole = max(sample(GROUPS[1:]), key=lambda completion: len(set(completion.tokens) & set(range(3, 29))))
        seen.ending = next(at + 1 for at, token in enumerate(whole.tokens) if 3 <= token < 29)
        stop = (chr(ord("a") + whole.tokens[seen.ending - 1] - 3),)
        seen.whole = whole
        seen.stopped = sample([[replace(original, stop=stop) for original in GROUPS[1]]])
        seen.after = sample(GROUPS)
        (seen.alone,) = sample([GROUPS[0][3:4]])
        weights.offload_engines(rollouts.engines)
        seen.gap, seen.stale_gap, seen.buckets = gap(seen.after), gap(seen.before), len(weights.buckets)
        seen.vllm_limit = gather([rollouts.engines[0].__ray_call__.remote(probes.vllm_batch_limit)])[0]
        seen.left = list(folder.glob("sync/*"))
        (seen.stand_ins,) = gather([rollouts.engines[0].__ray_call__.remote(probes.has_imported, kernels.__name__)])

        weights.buckets = weights.buckets[:-1]
        with pytest.raises(Exception) as refusal:  # noqa: PT011 - vLLM's workers raise their own kind
            weights.update_engines(rollouts.engines, version=2)
        seen.refusal = str(refusal.value)
    return seen


def test_logprobs_match_transformers(seen):
    stock = naive.load(seen.path)
    for request, completion in zip(REQUESTS, seen.before, strict=True):
        expected = naive.logprobs(stock, request.prompt, completion.tokens, TEMPERATURE)
        torch.testing.assert_close(torch.tensor(completion.logprobs), expected, rtol=0, atol=1e-4)


def test_logprobs_match_the_trainers_after_a_sync(seen):
    assert seen.gap < 1e-5
    assert seen.stale_gap > 0.1
    assert [{completion.weight_version for completion in completions} for completions in (seen.before, seen.after)] == [
        {0},
        {1},
    ]
    assert seen.buckets > 2
    assert seen.left == []


def test_an_update_that_misses_weights_is_refused(seen):
    assert "the weight update missed" in seen.refusal


def test_a_reply_keeps_its_stop_token_or_is_marked_as_cut_off(seen):
    completions = seen.before + seen.after
    assert {completion.truncated for completion in completions} == {True, False}
    for completion in completions:
        assert not set(completion.tokens[:-1]) & set(STOPS)
        assert len(completion.tokens) == 12 if completion.truncated else completion.tokens[-1] in STOPS


def test_a_reply_depends_on_its_seed_and_not_on_its_batch(seen):
    assert seen.alone.tokens == seen.after[3].tokens
    assert len({tuple(completion.tokens) for completion in seen.after}) > 12


def test_a_request_can_be_greedy_and_short(seen):
    one, other = seen.greedy
    assert (one.tokens, one.temperature) == (other.tokens, 1)
    assert len(one.tokens) <= 5


def test_a_stop_string_ends_a_reply_and_stays_in_it(seen):
    assert (seen.whole.tokens[: seen.ending], False) in [
        (completion.tokens, completion.truncated) for completion in seen.stopped
    ]


def test_engine_arguments_reach_vllm(seen):
    assert seen.vllm_limit == (20 if seen.spec.rollout.engine == "vllm" else None)


def test_only_vllm_on_a_cpu_imports_the_stand_ins(seen):
    assert seen.stand_ins == (seen.spec.rollout.engine == "vllm" and not GPUS)


def test_the_sampling_stand_in_follows_the_distribution():
    chances = torch.tensor([0.0, 0.6, 0.0, 0.3, 0.1, 0.0])
    drawn = kernels.sample(chances.log().expand(5000, -1), torch.arange(5000))
    shares = drawn.bincount(minlength=6) / 5000
    torch.testing.assert_close(shares, chances, rtol=0.12, atol=0)
