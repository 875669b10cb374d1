"""FSDP2 beside transformers, in float32."""

import pytest
import torch

from nrl_api.errors import UserError
from tests.support import tiny_model
from tests.trainer import naive, probes
from tests.trainer.batches import TEMPERATURE, groups, samples
from tests.trainer.world import label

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
    ("llama", 4, {"context": 2}, 1),  # Each sample goes alone, and some ranks are left with an empty pack.
]


@pytest.mark.parametrize(("family", "ranks", "layout", "budget"), CASES, ids=label)
def test_loss_and_gradients_match_the_naive_reference(world, tmp_path, family, ranks, layout, budget):
    path = tiny_model(tmp_path, family, **FAMILIES[family])
    trainer = world.trainer(path, ranks, "fsdp", layout, training={"maxTokensPerDevice": budget})
    seen = trainer.backward(samples(groups()), probes.backward_in_slices)
    loss, gradients = naive.loss_and_gradients(path, groups(), TEMPERATURE)
    assert abs(loss) > 0.01
    assert sum(tally.loss for tally in seen) == pytest.approx(loss, abs=1e-6)
    torch.testing.assert_close(trainer.whole("grad"), gradients, rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize(("family", "settings"), [("hyperclovax", {"logits_scaling": 4.0}), ("nemotron", {})])
def test_a_family_whose_packed_logprobs_would_be_wrong_is_refused(world, tmp_path, family, settings):
    with pytest.raises(UserError, match=f"{family} cannot be trained on packed samples"):
        world.trainer(tiny_model(tmp_path, family, **settings))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "phimoe", "gpt2"])
def test_transformers_loads_the_export(world, tmp_path, family):
    path = tiny_model(tmp_path / "model", family, **FAMILIES[family])
    trainer = world.trainer(path, 2)
    trainer.learn(samples(groups()))
    (path / "model.safetensors").unlink()
    trainer.policy.export(path)
    assert len(list(path.glob("*.safetensors"))) > 1
    naive.load(path).save_pretrained(tmp_path / "again")
    torch.testing.assert_close(naive.stored(tmp_path / "again"), trainer.whole(), rtol=0, atol=0)
