"""Top-p and top-k, AdamW's settings and LoRA's dropout on real ranks, beside plain PyTorch."""

from dataclasses import replace

import pytest
import torch

from nrl_trainer.experience import Episode, Group, Prompt
from nrl_trainer.samples import Completion, Request, Sample, SamplingFilter
from tests.support.trainer import batches, naive
from tests.support.trainer.batches import TEMPERATURE
from tests.support.trainer.world import generate, label, pods

pytestmark = [pytest.mark.parity, pytest.mark.slow]
LAYOUTS = [("fsdp", {}), ("fsdp", {"context": 2}), ("megatron", {"tensor": 2}), ("megatron", {"pipeline": 2})]
layouts = pytest.mark.parametrize(("backend", "layout"), LAYOUTS, ids=label)
SMALL_PACKS = {"maxTokensPerDevice": 30}
FILTER = SamplingFilter(top_p=0.6, top_k=30)


def groups(seed=0, **fields):
    return [
        Group(
            Prompt("", "", prompt, {}),
            [
                Episode((Sample(prompt, completion(tokens, **fields)),), "", reward=reward)
                for tokens, reward in zip(completions, rewards, strict=True)
            ],
        )
        for prompt, completions, rewards in batches.groups(seed)
    ]


def completion(tokens, sampling_filter=None):
    """Under a filter, the engine has counted the kept tokens at every second place."""
    counts = [(1 + index) * (index % 2) for index in range(len(tokens))] if sampling_filter else None
    logprobs = [-1.0] * len(tokens)
    return Completion(tokens, logprobs, temperature=TEMPERATURE, sampling_filter=sampling_filter, kept_counts=counts)


def filtered_logprobs(model, sample):
    """Renormalizes over the sampled token and the likeliest others. Most of these made-up tokens are unlikely ones."""
    logprobs = []
    rows = naive.logits(model, sample.prompt, sample.completion.tokens) / TEMPERATURE
    for row, token, count in zip(rows, sample.completion.tokens, sample.completion.kept_counts, strict=True):
        likeliest = row.argsort(descending=True).tolist()
        cumulative = row[likeliest[: FILTER.top_k]].softmax(0).cumsum(0)
        size = count or 1 + int((cumulative < FILTER.top_p).sum())
        kept = [token, *(other for other in likeliest if other != token)][:size]
        logprobs.append(row[kept].log_softmax(0)[0])
    return torch.stack(logprobs)


@layouts
@pytest.mark.parametrize("in_reward", [False, True])
def test_the_loss_is_that_of_the_kept_tokens_and_the_kl_that_of_all(world, model, backend, layout, in_reward):
    policy = naive.load(model("llama"))
    reference = naive.load(model("llama")).requires_grad_(False)
    adam = torch.optim.Adam(policy.parameters(), lr=1e-3)
    expected = []
    for seed in range(2):
        terms = []
        kls = []
        for group in groups(seed, sampling_filter=FILTER):
            samples = [episode.samples[0] for episode in group.episodes]
            log_ratios = [
                naive.logprobs(policy, sample.prompt, sample.completion.tokens, TEMPERATURE)
                - naive.logprobs(reference, sample.prompt, sample.completion.tokens, TEMPERATURE)
                for sample in samples
            ]
            penalties = torch.stack([log_ratio.sum().detach() for log_ratio in log_ratios])
            rewards = torch.tensor(group.rewards) - 0.5 * in_reward * penalties
            for sample, advantage, log_ratio in zip(samples, rewards - rewards.mean(), log_ratios, strict=True):
                terms.append(-advantage * filtered_logprobs(policy, sample) + 0.5 * (not in_reward) * log_ratio)
            kls += log_ratios
        adam.zero_grad()
        loss = torch.cat(terms).mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), 1)
        adam.step()
        expected.append([loss.item(), norm.item(), torch.cat(kls).mean().item()])

    kl = {"coefficient": 0.5, "estimator": "k1", "inReward": in_reward}
    algorithm = {"advantage": "group-centered", "loss": "reinforce", "kl": kl}
    trainer = world.trainer(model("llama"), 2, backend, layout, algorithm=algorithm, training=SMALL_PACKS)
    rows = [trainer.step(groups(seed, sampling_filter=FILTER)) for seed in range(2)]
    ours = [[row["loss"], row["gradNorm"], row["kl"]] for row in rows]
    torch.testing.assert_close(torch.tensor(ours), torch.tensor(expected), rtol=2e-3, atol=2e-5)


@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_the_trainer_has_the_log_probs_that_the_engine_sampled_with(world, model, tmp_path, engine):
    rollout = {"engine": engine, "topP": 0.4, "topK": 150}
    cluster = {"rollout": pods(1)}
    trainer = world.trainer(model("llama"), 2, "megatron", {"tensor": 2}, rollout=rollout, cluster=cluster)
    requests = [Request([3, 4, 5 + seed], seed) for seed in range(16)]
    likeliest = [Request([3, 4], seed, eval_filter=SamplingFilter(top_k=1)) for seed in range(3)]
    with trainer.engines(tmp_path) as (router, weight_sync):
        weight_sync.update_engines(router.engines, 0)
        completions, greedy = generate(router, [requests, likeliest])
    samples = [Sample(request.prompt, sampled) for request, sampled in zip(requests, completions, strict=True)]

    def gap(samples):
        recomputed = trainer.train_group.compute_logprobs(samples, "policy")
        pairs = zip(recomputed, completions, strict=True)
        return max((torch.tensor(ours) - torch.tensor(theirs.logprobs)).abs().max() for ours, theirs in pairs)

    counts = {count for sampled in completions for count in sampled.kept_counts}
    assert len(counts) > 3
    assert (0 in counts) == (engine == "vllm")  # Only vLLM leaves the large sets uncounted.
    assert gap(samples) < 1e-4
    assert gap([replace(sample, completion=replace(sample.completion, kept_counts=None)) for sample in samples]) < 1e-4
    assert gap([sample.unfiltered() for sample in samples]) > 0.5
    assert len({tuple(sampled.tokens) for sampled in greedy}) == 1


ADAMW = {"weightDecay": 2.0, "betas": [0.5, 0.7], "epsilon": 1e-3}


@pytest.mark.parametrize(("backend", "layout"), [LAYOUTS[0], *LAYOUTS[2:]], ids=label)
def test_adamw_has_its_settings_and_a_resumed_run_those_that_it_is_given(world, model, tmp_path, backend, layout):
    plain = naive.load(model("qwen2"))
    adam = torch.optim.AdamW(plain.parameters(), lr=0.01, weight_decay=2.0, betas=(0.5, 0.7), eps=1e-3)
    for seed in range(3):
        if seed == 2:
            adam.param_groups[0].update(weight_decay=1.0, betas=(0.8, 0.9))
        adam.zero_grad()
        naive.loss(plain, batches.groups(seed), TEMPERATURE).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1)
        adam.step()

    def start(**changes):
        training = {"learningRate": 0.01, "optimizer": ADAMW | changes}
        return world.trainer(model("qwen2"), 2, backend, layout, training=training)

    trainer = start()
    initial = trainer.whole()
    trainer.save(tmp_path / "unused", trainer.state.contents)  # It has Adam make its state, in a step of no gradient.
    torch.testing.assert_close(trainer.whole(), initial, rtol=0, atol=0)
    trainer.step(groups(0))
    trainer.step(groups(1))
    state = trainer.state
    trainer.save(tmp_path / "saved", state.contents)
    trainer = start(weightDecay=1.0, betas=[0.8, 0.9])
    trainer.train_group.load(tmp_path / "saved", state.contents)
    trainer.step(groups(2))
    expected = {name: weight.detach() for name, weight in plain.named_parameters()}
    torch.testing.assert_close(trainer.whole(), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("backend", ["fsdp", "megatron"])
def test_weight_decay_leaves_a_frozen_router_alone(world, model, backend):
    training = {"optimizer": ADAMW, "freezeRouter": True}
    trainer = world.trainer(model("qwen3_moe"), 2, backend, training=training)
    before = trainer.whole()
    trainer.step(groups())
    unchanged = {name for name, weight in trainer.whole().items() if weight.equal(before[name])}
    assert unchanged == {name for name in before if name.endswith("mlp.gate.weight")} != set()


@pytest.mark.parametrize(("backend", "layout"), [LAYOUTS[0], *LAYOUTS[2:]], ids=label)
def test_dropout_has_the_same_masks_in_recomputation_and_after_a_resume(world, model, tmp_path, backend, layout):
    def start(dropout=0.5, **training):
        training |= SMALL_PACKS | {"learningRate": 0.02}
        return world.trainer(
            model("llama"), 2, backend, layout, model={"lora": {"dropout": dropout}}, training=training
        )

    def norms(trainer, steps):
        return [trainer.step(groups())["gradNorm"] for _ in range(steps)]

    without_dropout = norms(start(dropout=0), 1)
    recomputed = norms(start(recomputeActivations=True), 3)
    trainer = start()
    uninterrupted = norms(trainer, 2)
    state = trainer.state
    trainer.save(tmp_path, state.contents)
    uninterrupted += norms(trainer, 1)
    weights = trainer.whole()
    samples = [episode.samples[0] for episode in groups()[0].episodes]
    first_pass = trainer.train_group.compute_logprobs(samples, "policy")
    assert trainer.train_group.compute_logprobs(samples, "policy") == first_pass
    assert uninterrupted[0] != pytest.approx(without_dropout[0], rel=0.01)
    assert recomputed == pytest.approx(uninterrupted, rel=1e-4)

    trainer = start()
    trainer.train_group.load(tmp_path, state.contents)
    trainer.state = state
    assert norms(trainer, 1) == uninterrupted[2:]
    torch.testing.assert_close(trainer.whole(), weights, rtol=0, atol=0)
