"""Adapters on real ranks and engines, beside plain PEFT."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoConfig

from nrl_api.errors import UserError
from nrl_trainer.backends import optimizer_state
from nrl_trainer.backends.protocol import CheckpointContents
from nrl_trainer.models import pretrained
from nrl_trainer.preflight import gpu_footprint
from nrl_trainer.preflight.model_shape import ModelShape
from nrl_trainer.samples import Request, Sample
from tests.integration.trainer.test_learner import experience, ppo, steps
from tests.support.common import spec, tiny_model, tiny_tokenizer
from tests.support.plugin.stored_runs import StandIn, contents, write_checkpoint
from tests.support.trainer import naive, probes
from tests.support.trainer.batches import TEMPERATURE, groups, samples
from tests.support.trainer.world import generate, label

pytestmark = pytest.mark.parity
slow = partial(pytest.param, marks=pytest.mark.slow)
LORA = {"rank": 3, "alpha": 5}  # Two ranks share three rows unevenly.
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
PROMPT = [0, 9, 8, 7]
COMPLETION = [12, 30, 4, 1]


def adapted(world, path, ranks=2, layout=None, lora=LORA, **changes):
    """A trainer with LoRA that has made one step, since an adapter begins as zero."""
    changes["training"] = {"learningRate": 0.02} | changes.get("training", {})
    trainer = world.trainer(path, ranks, "fsdp", layout, model={"lora": lora}, **changes)
    trainer.learn(samples(groups(1)))
    return trainer


def trainer_logprobs(trainer):
    completion = replace(samples(groups())[0].sample.completion, tokens=COMPLETION, temperature=1)
    return torch.tensor(trainer.train_group.compute_logprobs([Sample(PROMPT, completion)], "policy")[0])


@pytest.mark.parametrize(
    ("name", "ranks", "layout", "targets"),
    [
        ("llama", 2, {}, None),
        slow("llama", 1, {}, None),
        slow("qwen2", 2, {"context": 2}, ["v_proj", "layers.1.mlp.up_proj"]),
        slow("qwen3", 2, {}, ["layers.1.self_attn.q_proj"]),
        slow("qwen3_moe", 4, {}, ATTENTION),
    ],
    ids=label,
)
def test_gradients_are_pefts(world, model, name, ranks, layout, targets):
    training = {"maxTokensPerDevice": 30, "recomputeActivations": bool(layout)}
    trainer = adapted(world, model(name), ranks, layout, LORA | {"targets": targets}, training=training)
    plain = get_peft_model(
        naive.load(model(name)), LoraConfig(r=3, lora_alpha=5, target_modules=targets or "all-linear")
    )
    assert not set_peft_model_state_dict(plain, trainer.whole()).unexpected_keys
    metrics_by_rank = trainer.backward(samples(groups()))
    loss = naive.loss(plain, groups(), TEMPERATURE)
    loss.backward()
    expected = {
        key.replace(".default", ""): parameter.grad
        for key, parameter in plain.named_parameters()
        if parameter.requires_grad
    }
    assert sum(metrics.loss for metrics in metrics_by_rank) == pytest.approx(loss.item(), abs=1e-6)
    assert all(gradient.any() for gradient in expected.values())
    torch.testing.assert_close(trainer.whole("grad"), expected, rtol=1e-4, atol=2e-6)


@pytest.mark.slow
def test_adapters_begin_from_the_seed_alone(world, model):
    one, two, other = (
        world.trainer(model("llama"), ranks, model={"lora": LORA}, training={"seed": seed}).whole()
        for ranks, seed in ((1, 5), (2, 5), (2, 6))
    )
    torch.testing.assert_close(one, two, rtol=0, atol=0)
    assert all(one[name].equal(other[name]) == ("lora_B" in name) for name in one)


@pytest.mark.parametrize("name", ["llama", slow("some-experts"), slow("gpt2")])
def test_the_export_is_the_merged_model_with_its_adapter(world, model, tmp_path, name):
    path = tiny_model(tmp_path / "base", name) if name == "gpt2" else model(name)
    trainer = adapted(world, path)
    folder = tmp_path / "model"
    folder.mkdir()
    trainer.train_group.export(folder)
    replace(trainer.model, tokenizer=tiny_tokenizer()).save_all_but_weights(folder, "float32")
    assert json.loads((folder / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == "org/model"
    loaded = PeftModel.from_pretrained(naive.load(path), folder / "adapter")
    expected = trainer_logprobs(trainer)
    saved = get_peft_model_state_dict(loaded, save_embedding_layers=False)
    torch.testing.assert_close(saved, trainer.whole(), rtol=0, atol=0)
    for exported in (loaded, naive.load(folder)):
        torch.testing.assert_close(naive.logprobs(exported, PROMPT, COMPLETION, 1), expected, rtol=0, atol=1e-4)
    assert (naive.logprobs(naive.load(path), PROMPT, COMPLETION, 1) - expected).abs().mean() > 0.05
    assert naive.stored(folder).keys() == naive.stored(path).keys()


def test_download_gives_a_checkpoints_adapter(world, model, tmp_path, monkeypatch, nrl):
    trainer = adapted(world, model("llama"))
    cluster = StandIn(tmp_path, monkeypatch)
    trainer.save(tmp_path / "written", CheckpointContents(updates=1))
    directory = cluster.run(spec={"model": {"lora": LORA}})
    write_checkpoint(directory, 1, contents(tmp_path / "written"))
    replace(trainer.model, tokenizer=tiny_tokenizer()).save_all_but_weights(directory.model_files, "float32")
    code, _, notes = nrl("download", "demo", "--checkpoint", "latest", "-o", "got")
    assert code == 0
    assert "only the adapter" in notes
    torch.testing.assert_close(load_file(Path("got/adapter_model.safetensors")), trainer.whole(), rtol=0, atol=0)
    loaded = PeftModel.from_pretrained(naive.load(model("llama")), "got")
    torch.testing.assert_close(
        naive.logprobs(loaded, PROMPT, COMPLETION, 1), trainer_logprobs(trainer), rtol=0, atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_the_engines_logprobs_follow_the_adapter(world, model, tmp_path, engine):
    trainer = adapted(world, model("qwen2"), rollout={"engine": engine})
    with trainer.engines(tmp_path) as (rollouts, weights):
        trainer.each(probes.offload, True)
        trainer.each(probes.offload, False)  # As a sync on a shared GPU does.
        weights.update_engines(rollouts.engines, version=1)
        (completions,) = generate(rollouts, [[Request(PROMPT, seed) for seed in range(8)]])
    engine_logprobs = [completion.logprobs for completion in completions]
    base = naive.load(model("qwen2"))
    recomputed = trainer.train_group.compute_logprobs(
        [Sample(PROMPT, completion) for completion in completions], "policy"
    )
    torch.testing.assert_close(engine_logprobs, recomputed, rtol=0, atol=1e-4)
    assert naive.logprobs(base, PROMPT, completions[0].tokens, TEMPERATURE).tolist() != pytest.approx(
        engine_logprobs[0], abs=0.05
    )


@pytest.mark.slow
def test_offloaded_and_resumed_ppo_has_the_same_bits_and_a_full_critic(world, model, tmp_path):
    lora = {"dtype": "bfloat16", "lora": LORA}
    algorithm = ppo(model("llama")) | {"updates": {"passes": 2}}  # Whitened advantages make a first pass's loss zero.
    start = partial(world.trainer, model("llama"), 2, model=lora, algorithm=algorithm)
    batches = [(experience(seed), []) for seed in range(4)]
    names = ("loss", "gradNorm", "valueLoss", "kl")
    trainer = start()
    steps(trainer, batches[:2])
    saved_state = trainer.state
    trainer.save(tmp_path, saved_state.contents)
    undisturbed = steps(trainer, batches[2:], names)
    weights = trainer.whole()
    assert undisturbed.all()
    assert all("lora_" in name for name in weights)
    assert not any("lora_" in name for name in trainer.whole(which="critic"))

    trainer = start(training={"offload": True})
    trainer.train_group.load(tmp_path, saved_state.contents)
    trainer.state = saved_state
    assert steps(trainer, batches[2:], names).equal(undisturbed)
    torch.testing.assert_close(trainer.whole(), weights, rtol=0, atol=0)


def test_the_estimate_is_what_a_rank_really_holds(world, model):
    def held(rank):
        optimizer_state.allocate(*rank.model_state.policy.optimizers)
        memory = rank.model_state.policy.memory()
        gradient = sum(shard.tensor.nbytes for shard in rank.model_state.policy.shards())
        return sum(tensor.untyped_storage().nbytes() for tensor in (*memory.weights, *memory.moments)) + gradient

    trainer = world.trainer(model("llama"), 2, model={"dtype": "bfloat16", "lora": {"rank": 2}})
    shape = ModelShape.of(pretrained.build_meta_model(AutoConfig.from_pretrained(model("llama"))), 128)
    assert trainer.each(held) == [gpu_footprint.trainer_need(trainer.spec, shape).least] * 2
    assert gpu_footprint.trainer_need(trainer.spec, shape).least < 3 * shape.parameters / 2


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("qproj", "the model has no layer qproj; did you mean q_proj"),
        ("proj", "the model has no layer proj; "),
        ("embed_tokens", "embed_tokens is not a linear layer .*; choose from q_proj, k_proj, v_proj, o_proj$"),
        ("lm_head", "lm_head is not a linear layer within the language model's blocks"),
        ("down_proj", "down_proj is not a linear layer"),
        ("gate", "gate is not a linear layer"),
    ],
)
def test_a_target_that_cannot_be_adapted_is_refused(model, target, words):
    model_spec = spec(model={"lora": {"targets": ["k_proj", target]}}).model
    with pytest.raises(UserError, match=f"^spec.model.lora.targets: {words}"):
        pretrained.read_config(model_spec, str(model("qwen3_moe")))
