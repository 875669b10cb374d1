import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from nrl_api.errors import UserError
from nrl_trainer.backends import packed_model
from tests.support import CHECKOUT, tiny_model
from tests.trainer import naive
from tests.trainer.ranks import GPU, TEMPERATURE, backend, gradients, groups, process_group, shares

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


@pytest.fixture
def one_rank(tmp_path):
    with process_group(tmp_path, gpu=GPU):
        yield


def reference(path):
    return AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager")


def expected_gradients(path):
    model = reference(path)
    loss = naive.loss(model, groups(), TEMPERATURE)
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("budget", [4096, 30])
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_match_the_naive_reference(one_rank, tmp_path, monkeypatch, family, budget):
    monkeypatch.setattr(packed_model, "_LOGITS_AT_ONCE", 300)
    path = tiny_model(tmp_path / "model", family, **FAMILIES[family])
    fsdp = backend(path, gpu=GPU)
    loss, _ = fsdp.backward(*shares(groups(), budget=budget)[0])
    expected_loss, expected = expected_gradients(path)
    assert abs(expected_loss) > 0.01
    assert loss == pytest.approx(expected_loss, abs=1e-6)
    torch.testing.assert_close(gradients(fsdp), expected, rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize(("family", "settings"), [("hyperclovax", {"logits_scaling": 4.0}), ("nemotron", {})])
def test_a_family_whose_packed_logprobs_would_be_wrong_is_refused(tmp_path, family, settings):
    with pytest.raises(UserError, match=f"{family} cannot be trained on packed samples"):
        packed_model.PackedModel(tiny_model(tmp_path, family, **settings), TEMPERATURE)


def test_two_ranks_match_one(project, tmp_path):
    command = [sys.executable, "-m", "tests.trainer.ranks", project / "model", tmp_path]
    processes = [subprocess.Popen([*command, str(rank), "2"], cwd=CHECKOUT) for rank in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    with process_group(tmp_path.parent):
        fsdp = backend(project / "model")
        one = fsdp.backward(*shares(groups())[0])[0], gradients(fsdp)
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"rank-{rank}.pt"), one, rtol=1e-4, atol=2e-6)


def test_steps_match_adam_with_clipping(one_rank, project):
    fsdp, model = backend(project / "model", gpu=GPU, maxGradNorm=0.5, learningRate=1e-3), reference(project / "model")
    adam = torch.optim.Adam(model.parameters(), lr=1e-3)
    for seed in range(3):
        adam.zero_grad()
        naive.loss(model, groups(seed), TEMPERATURE).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()
        adam.step()
        assert norm > 0.5
        assert fsdp.learn(*shares(groups(seed))[0]).grad_norm == pytest.approx(norm, rel=1e-3)


def test_bfloat16_computes_nearly_the_same_and_keeps_float32_weights(one_rank, project):
    fsdp = backend(project / "model", "bfloat16", gpu=GPU)
    fsdp.backward(*shares(groups())[0])
    ours, expected = (
        torch.cat([value.flatten() for value in found.values()])
        for found in (gradients(fsdp), expected_gradients(project / "model")[1])
    )
    assert 0 < (ours - expected).norm() / expected.norm() < 0.05
    assert {parameter.dtype for parameter in fsdp.model.parameters()} == {torch.float32}


def test_a_checkpoint_brings_back_adam_but_not_the_old_learning_rate(one_rank, project, tmp_path):
    first, second, frozen = (backend(project / "model", gpu=GPU, learningRate=rate) for rate in (0.01, 0.01, 0))
    first.learn(*shares(groups(0))[0])
    first.save(tmp_path / "saved")
    saved = first.bucket(0, checkpoint_names=False)
    second.load(tmp_path / "saved")
    frozen.load(tmp_path / "saved")
    for fsdp in (first, second, frozen):
        fsdp.learn(*shares(groups(1))[0])
    assert first.bucket(0, False) == second.bucket(0, False) != saved == frozen.bucket(0, False)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt2"])
def test_transformers_loads_the_export(one_rank, tmp_path, family):
    path = tiny_model(tmp_path / "model", family, **FAMILIES[family])
    fsdp = backend(path, gpu=GPU)
    fsdp.learn(*shares(groups())[0])
    (path / "model.safetensors").unlink()
    fsdp.export(path)
    assert len(list(path.glob("*.safetensors"))) > 1
    trained = {name: parameter.full_tensor().cpu() for name, parameter in fsdp.model.lm.named_parameters()}
    torch.testing.assert_close(dict(reference(path).named_parameters()), trained, rtol=0, atol=0)


def test_a_gradient_that_is_not_finite_changes_no_weight(one_rank, project):
    fsdp = backend(project / "model", gpu=GPU)
    before, (packs, _) = fsdp.bucket(0, False), shares(groups())[0]
    with pytest.raises(FloatingPointError, match="not updated"):
        fsdp.learn(packs, reply_tokens=0)
    assert fsdp.bucket(0, False) == before
