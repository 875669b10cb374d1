"""FSDP2 beside transformers, in float32."""

from unittest import mock

import pytest
import torch

from nrl_trainer.backends.protocol import CheckpointContents, MemoryPlan, PassAborted
from nrl_trainer.preflight import memory_plan
from tests.support.common import tiny_model
from tests.support.trainer import naive, probes
from tests.support.trainer.batches import TEMPERATURE, groups, samples
from tests.support.trainer.world import label, slow_but_for_two_families

pytestmark = pytest.mark.parity

FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {},
    "mistral": {"sliding_window": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "phimoe": {"num_local_experts": 4, "sliding_window": 4, "router_jitter_noise": 0.01},
    "granite": {"logits_scaling": 4.0},
    "cohere": {"logit_scale": 0.5},
    "gemma3_text": {"final_logit_softcapping": 2.0, "sliding_window": 4},
    "gpt2": {"attn_pdrop": 0.5},
}
CASES = [
    *((family, 1, {}, budget) for family in FAMILIES for budget in (4096, 30)),
    *(
        (family, 2, layout, 30)
        for family in ("llama", "mistral", "qwen3_moe", "gpt2")
        for layout in ({}, {"context": 2})
    ),
    ("llama", 2, {}, 1),
    ("llama", 4, {"context": 2}, 1),  # Each sample goes alone, and some ranks are left with an empty micro-batch.
]


@pytest.mark.parametrize(("family", "ranks", "layout", "budget"), slow_but_for_two_families(CASES), ids=label)
def test_loss_and_gradients_match_the_naive_reference(world, tmp_path, family, ranks, layout, budget):
    path = tiny_model(tmp_path, family, **FAMILIES[family])
    trainer = world.trainer(path, ranks, "fsdp", layout, training={"maxTokensPerDevice": budget})
    metrics_by_rank = trainer.backward(samples(groups()), probes.backward_in_slices)
    loss, gradients = naive.loss_and_gradients(path, groups(), TEMPERATURE)
    assert abs(loss) > 0.01
    assert sum(metrics.loss for metrics in metrics_by_rank) == pytest.approx(loss, abs=1e-6)
    torch.testing.assert_close(trainer.whole("grad"), gradients, rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "phimoe", "gpt2"])
def test_transformers_loads_the_export(world, tmp_path, family):
    path = tiny_model(tmp_path / "model", family, **FAMILIES[family])
    trainer = world.trainer(path, 2)
    trainer.learn(samples(groups()))
    (path / "model.safetensors").unlink()
    trainer.train_group.export(path)
    assert len(list(path.glob("*.safetensors"))) > 1
    naive.load(path).save_pretrained(tmp_path / "again")
    torch.testing.assert_close(naive.stored(tmp_path / "again"), trainer.whole(), rtol=0, atol=0)


PLANS = {
    "kept-alone": (1, MemoryPlan(keeps_gathered=True, keeps_gradient=True)),
    "kept": (2, MemoryPlan(keeps_gathered=True, keeps_gradient=True)),
    "gradient-kept": (2, MemoryPlan(keeps_gradient=True)),
    "replicated": (2, MemoryPlan(replicas=2)),
    "hybrid": (4, MemoryPlan(replicas=2, keeps_gathered=True)),
}


def planned(world, path, name, **changes):
    ranks, plan = PLANS[name]
    with mock.patch.object(memory_plan, "minimal", return_value=memory_plan.DevicePlan(plan, offloads=False)):
        return world.trainer(path, ranks, training={"maxTokensPerDevice": 1}, **changes)


@pytest.mark.slow
@pytest.mark.parametrize("plan", PLANS)
def test_a_memory_plan_changes_no_gradient_and_no_checkpoint(world, model, tmp_path, plan):
    trainer = planned(world, model("qwen3"), plan)
    trainer.backward(samples(groups()))
    _, gradients = naive.loss_and_gradients(model("qwen3"), groups(), TEMPERATURE)
    torch.testing.assert_close(trainer.whole("grad"), gradients, rtol=1e-4, atol=5e-6)
    assert trainer.each(probes.step) == pytest.approx([naive.norm(gradients)] * PLANS[plan][0], rel=1e-5)

    trainer.train_group.begin_save(tmp_path, CheckpointContents(updates=1), len, copy=True)
    assert trainer.train_group.save_result(wait=True).error is None
    saved = {kind: trainer.whole(kind) for kind in ("weight", "exp_avg")}
    trainer = world.trainer(model("qwen3"), 2)
    trainer.train_group.load(tmp_path, CheckpointContents(updates=1))
    torch.testing.assert_close({kind: trainer.whole(kind) for kind in saved}, saved, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("plan", ["kept", "replicated"])
def test_an_abandoned_pass_leaves_nothing_of_a_gradient_that_was_held_back(world, model, plan):
    trainer = planned(world, model("qwen3"), plan, model={"dtype": "bfloat16"})
    undisturbed = trainer.learn(samples(groups()))
    trainer = planned(world, model("qwen3"), plan, model={"dtype": "bfloat16"})
    with pytest.raises(PassAborted):
        trainer.backward(samples(groups(1)), probes.backward_of_two_micro_batches)
    assert trainer.learn(samples(groups())).grad_norm == pytest.approx(undisturbed.grad_norm, rel=1e-3)


@pytest.mark.slow
def test_lora_merges_the_same_under_hybrid_sharding(world, model, tmp_path):
    exports = []
    for plan in ("kept-alone", "hybrid"):
        trainer = planned(world, model("qwen3"), plan, model={"lora": {"rank": 4}})
        trainer.learn(samples(groups()))
        trainer.train_group.export(tmp_path / plan)
        exports.append(naive.stored(tmp_path / plan))
    torch.testing.assert_close(*exports, rtol=0, atol=1e-4)
    assert naive.norm({name: exports[0][name] - weight for name, weight in naive.stored(model("qwen3")).items()}) > 0.01
