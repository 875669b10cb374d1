"""What makes a step fast on a GPU, in counts that need no clock. Nothing is compiled, so the launches are eager."""

import random
from dataclasses import replace
from functools import cache

import pytest

from nrl_operator.manifests.merge import merge
from nrl_trainer.actors.weight_sync import WeightSynchronizer
from nrl_trainer.samples import Completion
from tests.gpu import probes
from tests.support.common import tiny_model
from tests.support.trainer import naive
from tests.support.trainer.batches import TEMPERATURE, training_sample

LAYERS = 2
LARGE_GPU = 80 * 2**30
SMALL_GPU = 2**30  # Less than the estimates allow for CUDA itself.
WINDOW = 8  # Shorter than each sample.

both_backends = pytest.mark.parametrize("backend", ["fsdp", "megatron"])


@pytest.fixture(scope="module")
def grouped_model(tmp_path_factory):
    """Gives the folder of a model with two query heads for each key head. Megatron need not pad its vocabulary."""

    @cache
    def build(family="qwen2", layers=LAYERS):
        settings = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": layers}
        window = {"sliding_window": WINDOW} if family == "mistral" else {}
        return tiny_model(tmp_path_factory.mktemp(family), family, vocab_size=128, **settings, **window)

    return build


def batch(prompts, completions):
    """Training samples of uneven lengths, with that many completions of each prompt."""
    rng = random.Random(0)
    samples = []
    for _ in range(prompts):
        prompt = rng.choices(range(40), k=24)
        for _ in range(completions):
            tokens = rng.choices(range(40), k=rng.randint(4, 8))
            samples.append(
                training_sample(prompt, Completion(tokens, [0.0] * len(tokens), temperature=TEMPERATURE), rng.gauss())
            )
    return samples


def start(world, path, backend, dtype="bfloat16", gpu_bytes=LARGE_GPU, **changes):
    changes = merge({"algorithm": {"importanceSampling": "truncated"}}, changes)  # As in a run on GPUs.
    return world.trainer(path, 1, backend, gpu_bytes=gpu_bytes, model={"dtype": dtype}, **changes)


def counted(trainer, action):
    """The rank's counts for the second time, since the first also allocates and warms up."""
    action()
    trainer.each(probes.start_counting)
    action()
    (counts,) = trainer.each(probes.stop_counting)
    return counts


def update_counts(trainer, samples, micro_batches=1):
    assert len(trainer.train_group.split(samples)[0]) == micro_batches
    return counted(trainer, lambda: trainer.learn(samples))


@pytest.mark.parametrize(
    ("backend", "family", "shares_prompts", "kernel"),
    [
        ("fsdp", "qwen2", True, "flash"),
        ("fsdp", "qwen2", False, "flash"),
        ("fsdp", "mistral", True, "flash"),
        ("megatron", "qwen2", True, "flash"),
        ("megatron", "qwen2", False, "cudnn"),
    ],
)
def test_a_layer_makes_one_fused_attention_call_however_many_samples(
    world, grouped_model, backend, family, shares_prompts, kernel
):
    trainer = start(world, grouped_model(family), backend, training={"sharePrompts": shares_prompts})
    few = update_counts(trainer, batch(2, 2))
    many = update_counts(trainer, batch(3, 6))
    assert many.attention == {kernel: LAYERS}
    assert many.launches == few.launches


def test_float32_with_grouped_keys_and_a_window_does_not_fall_to_the_math_kernel(world, grouped_model):
    trainer = start(world, grouped_model("mistral"), "fsdp", "float32")
    assert set(update_counts(trainer, batch(2, 2)).attention) == {"efficient"}


@pytest.mark.parametrize(("backend", "budget"), [("fsdp", 171), ("megatron", 66)])
def test_launches_a_layer(world, grouped_model, backend, budget):
    """For a forward pass, a backward pass and the optimizer. Each budget is a twentieth above the count."""
    shallow, deep = (
        update_counts(start(world, grouped_model(layers=layers), backend), batch(2, 4)).launches
        for layers in (LAYERS, LAYERS + 1)
    )
    assert 0 < (deep - shallow).total() <= budget, deep - shallow


@both_backends
def test_the_host_waits_at_most_twice_a_micro_batch(world, grouped_model, backend):
    trainer = start(world, grouped_model(), backend, training={"maxTokensPerDevice": 64})
    for micro_batches in (1, 3):
        samples = batch(micro_batches, 4)
        waits = update_counts(trainer, samples, micro_batches).waits
        assert 0 < waits.total() <= 2 * micro_batches, waits


def step_counts(trainer, folder):
    """The counts of a step's weight sync, reference log-probs and update. No engine takes the weights."""
    sync = WeightSynchronizer(trainer.spec, trainer.train_group.workers, folder, offloads=trainer.plan.offloads)
    samples = batch(2, 4)

    def step():
        sync.update_engines([], version=0)
        reference = trainer.train_group.compute_logprobs([weighted.sample for weighted in samples], "reference")
        trainer.learn(
            [replace(sample, ref_logprobs=logprobs) for sample, logprobs in zip(samples, reference, strict=True)]
        )

    return counted(trainer, step)


WITH_REFERENCE = {"kl": {"coefficient": 0.1}}
# A step's 54 completion tokens come back as a float each. Its 100 or so tokens go out twice, with their indices.
RESULT_BYTES = 2**9
INPUT_BYTES = 2**14


@both_backends
def test_only_tokens_and_results_are_copied_when_the_trainer_and_the_engine_both_fit(
    world, grouped_model, tmp_path, backend
):
    trainer = start(world, grouped_model(), backend, algorithm=WITH_REFERENCE)
    counts = step_counts(trainer, tmp_path)
    assert 0 < counts.to_host.total() <= RESULT_BYTES
    assert 0 < counts.to_device.total() <= INPUT_BYTES


@both_backends
def test_an_offload_copies_the_state_once_and_through_pinned_memory(world, grouped_model, tmp_path, backend):
    trainer = start(world, grouped_model(), backend, gpu_bytes=SMALL_GPU, algorithm=WITH_REFERENCE)
    counts = step_counts(trainer, tmp_path)
    weight_bytes = sum(weight.nbytes for weight in naive.stored(grouped_model()).values())
    # The weights and Adam's two moments go out and back. The reference comes in, and the weights again after it.
    assert counts.to_host["pinned"] == pytest.approx(3 * weight_bytes, rel=0.02)
    assert counts.to_device["pinned"] == pytest.approx(5 * weight_bytes, rel=0.02)
    assert counts.to_host["pageable"] <= RESULT_BYTES
    assert counts.to_device["pageable"] == 0
