"""A small update of an adapter is less than bfloat16 can add to a weight. The engines and the export must have it.

With `-s`, these print the numbers in docs/models.md.
"""

from dataclasses import replace
from functools import partial
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM

from nrl_trainer.samples import Completion, Request, Sample
from nrl_trainer.weights.rounding import stochastically_rounded
from nrl_trainer.weights.shards import Shard
from tests.support.common import tiny_model, tiny_tokenizer
from tests.support.trainer import naive
from tests.support.trainer.batches import TEMPERATURE, training_sample
from tests.support.trainer.world import generate

slow = partial(pytest.param, marks=pytest.mark.slow)
LORA = {"rank": 16, "alpha": 32}
PROMPT = [0, 9, 8, 7]
# Every step favours the same tokens, so that small changes of the weights add up to a large one of the log-probs.
BATCH = [
    training_sample(PROMPT, Completion(list(range(first, 24, 2)), [0.0] * 8, temperature=TEMPERATURE), 1)
    for first in (8, 9)
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A base model in bfloat16, with weights of the usual size, as a real one is."""
    folder = tiny_model(tmp_path_factory.mktemp("base"), hidden_size=256, intermediate_size=512, initializer_range=0.02)
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def after_ten_steps(world, base, lora, lr=1e-5, **changes):
    trainer = world.trainer(base, model={"dtype": "bfloat16", "lora": lora}, training={"learningRate": lr}, **changes)
    for _ in range(10):
        trainer.learn(BATCH)
    return trainer


def changes_by_the_adapter(trainer):
    """What each adapter adds, by the name of the weight that it is added to."""
    adapter = trainer.whole()
    changes = {}
    for name in adapter:
        if name.endswith(".lora_A.weight"):
            weight = name.removeprefix("base_model.model.").replace(".lora_A", "")
            changes[weight] = LORA["alpha"] / LORA["rank"] * adapter[name.replace("lora_A", "lora_B")] @ adapter[name]
    return changes


def share_kept(weights, base, changes):
    """The projection of the weights' own change onto the right one."""
    before = naive.stored(base)
    products = [((weights[name].float() - before[name]) * change).sum() for name, change in changes.items()]
    return sum(products).item() / naive.norm(changes) ** 2


def test_the_export_keeps_the_change_as_transformers_loads_it(world, base, tmp_path):
    trainer = after_ten_steps(world, base, LORA, lr=2e-6)
    trainer.train_group.export(tmp_path)
    precision = trainer.train_group.config.export_precision
    replace(trainer.model, tokenizer=tiny_tokenizer()).save_all_but_weights(tmp_path, precision)

    loaded = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    changes = changes_by_the_adapter(trainer)
    kept = share_kept(loaded, base, changes)
    rounded = share_kept({name: weight.bfloat16() for name, weight in loaded.items()}, base, changes)
    print(f"The export keeps {kept:.2%} of the change, and {rounded:.2%} once rounded to bfloat16")
    assert kept == pytest.approx(1, abs=0.001)
    assert rounded < 0.5
    errors = {name: loaded[name] - weight - changes.get(name, 0) for name, weight in naive.stored(base).items()}
    assert naive.norm(errors) < 0.001 * naive.norm(changes)


def mean_gap(trainer, folder):
    with trainer.engines(folder) as (rollouts, weights):
        weights.update_engines(rollouts.engines, version=1)
        (completions,) = generate(rollouts, [[Request(PROMPT, seed) for seed in range(64)]])
        weights.offload_engines(rollouts.engines)
    recomputed = trainer.train_group.compute_logprobs(
        [Sample(PROMPT, completion) for completion in completions], "policy"
    )
    rows = zip(recomputed, completions, strict=True)
    return fmean(
        abs(trainer_logprob - engine_logprob)
        for row, completion in rows
        for trainer_logprob, engine_logprob in zip(row, completion.logprobs, strict=True)
    )


@pytest.mark.slow
@pytest.mark.parity
@pytest.mark.parametrize("engine", ["transformers", slow("vllm")])
def test_the_engine_follows_the_trainer_as_closely_as_without_lora(world, base, tmp_path, engine):
    without, with_lora = (
        mean_gap(after_ten_steps(world, base, lora, rollout={"engine": engine}), tmp_path) for lora in (None, LORA)
    )
    print(f"With {engine}, the log-prob gap is {without:.5f} without LoRA, and {with_lora:.5f} with it")
    assert with_lora < 1.25 * without


def test_merged_weights_reach_the_engine_with_all_of_the_change_on_average(world, base, tmp_path):
    trainer = after_ten_steps(world, base, LORA, lr=2e-6, rollout={"engineArgs": {"enable_lora": False}})

    def write_buckets(rank):
        rank.begin_sync(shared=False)
        for index in range(len(rank.buckets())):
            rank.write_bucket(index, tmp_path / f"{index}.safetensors")
        rank.end_sync()

    trainer.each(write_buckets)
    sent = naive.stored(tmp_path)
    changes = changes_by_the_adapter(trainer)
    assert {weight.dtype for weight in sent.values()} == {torch.bfloat16}
    assert share_kept(sent, base, changes) == pytest.approx(1, abs=0.03)


def rounded(numbers):
    return stochastically_rounded(Shard("weight", tuple(numbers.shape), (0,), numbers)).values()


@pytest.mark.parametrize("sign", [1, -1])
def test_a_number_is_rounded_to_each_neighbour_by_how_near_it_is(sign):
    step = 2**-7  # Between 1 and the next number of bfloat16.
    results = sign * rounded(torch.full((100_000,), sign * (1 + 0.1 * step))).float()
    assert set(results.tolist()) == {1, 1 + step}
    assert (results > 1).float().mean() == pytest.approx(0.1, abs=0.005)


def test_rounding_repeats_and_leaves_a_bfloat16_number_alone():
    numbers = torch.randn(10_000, generator=torch.Generator().manual_seed(0))
    assert rounded(numbers).equal(rounded(numbers))
    assert rounded(numbers.bfloat16().float()).equal(numbers.bfloat16())
