"""Megatron beside transformers, in float32."""

import numpy
import pytest
import torch

from tests.support.trainer import naive, probes
from tests.support.trainer.batches import TEMPERATURE, groups, samples
from tests.support.trainer.models import (
    DENSE_FAMILIES,
    EXPERT_FAMILIES,
    FAMILIES,
    MODELS,
    VOCABULARY,
    of_trained_weights,
)
from tests.support.trainer.world import GPUS, label, needs, slow_but_for_two_families

pytestmark = pytest.mark.parity

CASES = [
    *((family, 1, {}) for family in FAMILIES),
    *((family, 2, layout) for family in FAMILIES for layout in ({"pipeline": 2}, {})),
    *((family, 2, {"tensor": 2}) for family in DENSE_FAMILIES + EXPERT_FAMILIES if family != "gpt_oss"),
    *((family, 2, layout) for family in EXPERT_FAMILIES for layout in ({"expert": 2}, {"tensor": 2, "expert": 2})),
    *((name, 2, {"tensor": 2}) for name in MODELS if name.startswith(("llama-", "small-"))),
    ("five-layers", 2, {"pipeline": 2}),
    ("five-layers", 2, {"pipeline": 2, "virtualStages": 2}),
    ("four-layers-of-experts", 2, {"pipeline": 2, "virtualStages": 2}),
    ("some-experts", 2, {"pipeline": 2}),
    ("some-experts", 2, {"expert": 2}),
    ("llama", 4, {"tensor": 2, "pipeline": 2}),
    ("qwen2", 4, {"tensor": 2}),
    ("qwen3", 4, {"pipeline": 2}),
    ("qwen3_moe", 4, {"pipeline": 2, "expert": 2}),
    ("qwen3_moe", 4, {"tensor": 2, "expert": 2}),
    ("five-layers", 4, {"pipeline": 4}),
    ("nine-layers", 4, {"pipeline": 4, "virtualStages": 2}),
    ("five-layers", 4, {"pipeline": 2, "virtualStages": 2}),
    ("four-layers-of-experts", 4, {"tensor": 2, "pipeline": 2, "virtualStages": 2, "expert": 2}),
    ("some-experts", 4, {"pipeline": 2, "expert": 2}),
    ("gpt_oss", 4, {"tensor": 2, "expert": 2}),
    ("qwen3_5_moe", 4, {"tensor": 2}),
]


@pytest.mark.parametrize(("name", "ranks", "layout"), slow_but_for_two_families(CASES), ids=label)
def test_logits_loss_and_gradients_match_transformers(world, model, tmp_path, name, ranks, layout):
    path = model(name)
    stock = naive.load(model(name))
    vocabulary = stock.config.get_text_config().vocab_size
    batch = groups(vocabulary=vocabulary)
    trainer = world.trainer(path, ranks, "megatron", layout, training={"maxTokensPerDevice": 30})

    trainer.train_group.export(tmp_path)
    torch.testing.assert_close(naive.stored(tmp_path), naive.stored(path), rtol=0, atol=0)

    results = trainer.backward(samples(batch), probes.backward_with_logits)
    for dp_rank, micro_batches in enumerate(trainer.train_group.split(samples(batch))):
        shards = [
            torch.tensor(numpy.concatenate(logits)) for _, owner, logits in results if owner == dp_rank and logits
        ]
        assert len(shards) == layout.get("tensor", 1)
        actual = torch.cat(shards, dim=1) * TEMPERATURE
        plain_samples = [weighted.sample for micro_batch in micro_batches for weighted in micro_batch]
        expected = torch.cat([naive.logits(stock, sample.prompt, sample.completion.tokens) for sample in plain_samples])
        torch.testing.assert_close(actual, expected, rtol=0, atol=3e-5)

    loss, gradients = naive.loss_and_gradients(path, batch, TEMPERATURE)
    gradients = of_trained_weights(gradients)
    assert abs(loss) > 0.01
    assert sum(metrics.loss for metrics, *_ in results) == pytest.approx(loss, abs=1e-6)
    torch.testing.assert_close(trainer.whole("grad"), gradients, rtol=1e-4, atol=5e-6)
    exact_norm = naive.norm({name: gradient.double() for name, gradient in gradients.items()})
    assert trainer.each(probes.step) == pytest.approx([exact_norm] * ranks, rel=1e-5)


def test_each_data_parallel_rank_keeps_half_of_adams_state(world, model):
    trainer = world.trainer(model("qwen2"), 2, "megatron")
    trainer.learn(samples(groups()))
    held = [sum(shard.tensor.size for shard in shards) for shards in trainer.each(probes.shards, "exp_avg")]
    total = sum(weight.numel() for weight in naive.stored(model("qwen2")).values())
    assert sum(held) == total
    assert max(held) < 0.55 * total


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(("ranks", "layout"), [(1, {}), (2, {"context": 2}), (4, {"context": 2})], ids=label)
def test_transformer_engines_attention_and_context_parallelism(world, model, name, ranks, layout):
    """Five samples, each alone, leave one of two data-parallel groups an empty micro-batch."""
    if not GPUS:
        pytest.skip("needs a GPU; tests/gpu runs it on simulated ones")
    needs("transformer_engine")
    batch = [*groups(vocabulary=VOCABULARY)[:1], ([3, 4], [[5, 6, 7], [8]], [0.0, 1.0])]
    changes = {"model": {"dtype": "bfloat16"}, "training": {"maxTokensPerDevice": 1, "sharePrompts": False}}
    trainer = world.trainer(model(name), ranks, "megatron", layout, **changes)
    assert all(trainer.each(probes.has_imported, "transformer_engine.pytorch"))
    trainer.backward(samples(batch))
    actual = trainer.whole("grad")
    _, expected = naive.loss_and_gradients(model(name), batch, TEMPERATURE)
    bound = 0.25 if name == "qwen3_moe" else 0.05  # Rounding can send a token to another expert.
    assert naive.norm({key: actual[key] - expected[key] for key in expected}) < bound * naive.norm(expected)


def test_only_a_cpu_imports_the_stand_ins(world, model):
    trainer = world.trainer(model("llama"), 1, "megatron")
    assert trainer.each(probes.has_imported, "nrl_trainer.backends.megatron.cpu") == [not GPUS]
