"""What each family must do on Megatron besides computing the right gradient, which test_megatron.py checks."""

from dataclasses import replace

import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict

from nrl_api.errors import UserError
from nrl_trainer.backends.protocol import CheckpointContents
from nrl_trainer.samples import Sample
from tests.integration.trainer.test_megatron import of_trained_weights
from tests.integration.trainer.test_model_engines import assert_the_engine_follows
from tests.support.common import tiny_tokenizer, write_rows
from tests.support.trainer import model_types, naive, vision_models
from tests.support.trainer.batches import TEMPERATURE, groups, samples
from tests.support.trainer.checking import checked_inputs
from tests.support.trainer.models import EXPERT_FAMILIES
from tests.support.trainer.world import label

pytestmark = [pytest.mark.parity, pytest.mark.slow]

LORA = {"rank": 3, "alpha": 5}
TENSOR = {"tensor": 2}
EXPERT = {"tensor": 2, "expert": 2}
VIRTUAL = {"pipeline": 2, "virtualStages": 2}
KINDS = ("weight", "exp_avg", "exp_avg_sq")


def learn(trainer, seed):
    update = trainer.learn(samples(groups(seed)))
    return torch.tensor([update.loss, update.grad_norm])


def logprobs(trainer, batch):
    return [torch.tensor(row) for row in trainer.train_group.compute_logprobs(batch, "policy")]


@pytest.mark.parametrize(
    ("name", "layout", "lora"),
    [
        ("mixtral", TENSOR, None),
        ("deepseek_v3", {"pipeline": 2}, None),
        ("four-layers-of-experts", VIRTUAL, None),
        ("gpt_oss", {}, None),
        ("qwen3_next", EXPERT, None),
        ("qwen3_5_moe", TENSOR, None),
        ("qwen3_next", TENSOR, LORA),
    ],
    ids=label,
)
def test_a_checkpoint_goes_to_fsdp_and_on_to_another_layout(world, model, tmp_path, name, layout, lora):
    other_layout = {"expert": 2}
    trainer = world.trainer(model(name), 2, "megatron", layout, model={"lora": lora})
    learn(trainer, 0)
    for updates, (backend, next_layout) in enumerate([("fsdp", {}), ("megatron", other_layout)], 1):
        contents = CheckpointContents(updates=updates)
        trainer.save(tmp_path / backend, contents)
        saved = {kind: trainer.whole(kind) for kind in KINDS}
        undisturbed = learn(trainer, updates)

        trainer = world.trainer(model(name), 2, backend, next_layout, model={"lora": lora})
        trainer.train_group.load(tmp_path / backend, contents)
        torch.testing.assert_close({kind: trainer.whole(kind) for kind in KINDS}, saved, rtol=0, atol=0)
        torch.testing.assert_close(learn(trainer, updates), undisturbed, rtol=1e-4, atol=1e-6)


def test_a_routers_bias_never_changes_and_stays_in_float32(world, model, tmp_path):
    path = model("deepseek_v3")
    trainer = world.trainer(path, 2, "megatron", {"expert": 2}, model={"dtype": "bfloat16"})
    learn(trainer, 0)
    trainer.train_group.export(tmp_path)
    exported = naive.stored(tmp_path)
    biases = {name: bias for name, bias in naive.stored(path).items() if name.endswith("e_score_correction_bias")}
    assert len(biases) == 2
    torch.testing.assert_close({name: exported.pop(name) for name in biases}, biases, rtol=0, atol=0)
    assert {weight.dtype for weight in exported.values()} == {torch.bfloat16}


def test_no_state_of_a_delta_net_passes_between_packed_samples(world, model):
    trainer = world.trainer(model("qwen3_5_text"), 2, "megatron", TENSOR)
    batch = samples(groups())
    assert len(trainer.train_group.split(batch)[0]) == 1
    plain_batch = [weighted.sample for weighted in batch]
    before = logprobs(trainer, plain_batch)
    for index, sample in enumerate(plain_batch):
        other_tokens = [token + 1 for token in sample.completion.tokens]
        changed = Sample([token + 1 for token in sample.prompt], replace(sample.completion, tokens=other_tokens))
        after = logprobs(trainer, [*plain_batch[:index], changed, *plain_batch[index + 1 :]])
        assert not after.pop(index).allclose(before[index], atol=0.01)
        torch.testing.assert_close(after, before[:index] + before[index + 1 :], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "ranks", "layout", "shares_prompts"),
    [
        ("short-window", 1, {}, True),
        ("short-window", 1, {}, False),
        ("glm4_moe", 1, {}, False),
        ("deepseek_v3", 2, TENSOR, True),
        ("qwen3_5_text", 2, TENSOR, False),
        ("qwen3_next", 2, {}, False),
        ("gpt_oss", 2, EXPERT, True),
    ],
    ids=label,
)
def test_bfloat16_is_near_transformers(world, model, name, ranks, layout, shares_prompts):
    batch = groups()[:1]
    training = {"sharePrompts": shares_prompts, "recomputeActivations": True}
    trainer = world.trainer(model(name), ranks, "megatron", layout, model={"dtype": "bfloat16"}, training=training)
    trainer.backward(samples(batch))
    actual = trainer.whole("grad")
    expected = of_trained_weights(naive.loss_and_gradients(model(name), batch, TEMPERATURE)[1])
    error = naive.norm({key: actual[key] - expected[key] for key in expected}) / naive.norm(expected)
    if name in EXPERT_FAMILIES:
        assert error < 0.25  # Rounding can send a token to another expert.
        return
    stock = naive.load(model(name)).bfloat16()
    naive.loss(stock, batch, TEMPERATURE).backward()
    stock_errors = {key: parameter.grad - expected[key] for key, parameter in stock.named_parameters()}
    stock_error = naive.norm(stock_errors) / naive.norm(expected)
    print(f"The gradient's relative error is {error:.3f}, and {stock_error:.3f} in transformers' own bfloat16")
    assert error < 1.5 * stock_error


@pytest.mark.parametrize(
    ("name", "layout", "targets"),
    [
        ("qwen2", {}, None),
        ("qwen3", TENSOR, ["v_proj", "layers.1.mlp.up_proj"]),
        ("five-layers", VIRTUAL, None),
        ("mixtral", {"expert": 2}, None),
        ("deepseek_v3", EXPERT, None),
        ("gpt_oss", EXPERT, None),
        ("qwen3_5_moe", TENSOR, None),
    ],
    ids=label,
)
def test_peft_loads_the_adapter_and_has_the_same_gradient(world, model, tmp_path, name, layout, targets):
    path = model(name)
    training = {"learningRate": 0.02, "maxTokensPerDevice": 30, "recomputeActivations": bool(layout)}
    trainer = world.trainer(path, 2, "megatron", layout, model={"lora": LORA | {"targets": targets}}, training=training)
    learn(trainer, 1)  # An adapter begins as zero.
    trainer.train_group.export(tmp_path)
    replace(trainer.model, tokenizer=tiny_tokenizer()).save_all_but_weights(tmp_path, "float32")
    adapted = PeftModel.from_pretrained(naive.load(path), tmp_path / "adapter", is_trainable=True)
    loaded = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    torch.testing.assert_close(loaded, trainer.whole(), rtol=0, atol=0)

    naive.loss(adapted, groups(), TEMPERATURE).backward()
    trainable = {key: parameter for key, parameter in adapted.named_parameters() if parameter.requires_grad}
    expected = {key.replace(".default", ""): parameter.grad for key, parameter in trainable.items()}
    assert all(gradient.any() for gradient in expected.values())
    trainer.backward(samples(groups()))
    torch.testing.assert_close(trainer.whole("grad"), expected, rtol=1e-4, atol=2e-6)

    assert naive.stored(tmp_path).keys() == naive.stored(path).keys()
    merged = tmp_path / "merged"  # transformers would find the adapter beside the weights.
    merged.mkdir()
    for file in [*tmp_path.glob("model*"), tmp_path / "config.json"]:
        file.rename(merged / file.name)
    torch.testing.assert_close(naive.load(merged).state_dict(), adapted.merge_and_unload().state_dict())


def test_adapters_begin_as_on_fsdp(world, model):
    on_fsdp = world.trainer(model("qwen3_next"), 2, model={"lora": LORA}).whole()
    on_megatron = world.trainer(model("qwen3_next"), 2, "megatron", TENSOR, model={"lora": LORA}).whole()
    torch.testing.assert_close(on_megatron, on_fsdp, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model_type", "engine", "lora"),
    [("qwen3_5_moe", "vllm", None), ("gpt_oss", "transformers", None), ("qwen3_5", "transformers", LORA)],
    ids=label,
)
def test_an_engine_follows_the_trainer(world, tmp_path, model_type, engine, lora):
    changes = {"model": {"lora": lora}, "rollout": {"engine": engine}, "training": {"learningRate": 0.01}}
    trainer = world.trainer(model_types.build(tmp_path, model_type), 1, "megatron", **changes)
    assert_the_engine_follows(trainer, tmp_path / "sync")


def test_a_row_with_an_image_is_refused_though_fsdp_has_taken_it(model, tmp_path):
    def check(backend, row):
        data = {"train": {"path": str(write_rows(tmp_path / "rows.jsonl", [row | {"answer": "1"}] * 8))}}
        return checked_inputs(model={"name": str(model("qwen3_5"))}, training={"backend": backend}, data=data)

    (tmp_path / "a.png").write_bytes(vision_models.picture(0))
    check("megatron", {"prompt": "what?"})
    check("fsdp", {"prompt": "what?", "image": "a.png"})
    with pytest.raises(UserError, match=r"rows\.jsonl:1: it has images, and megatron trains only on text"):
        check("megatron", {"prompt": "what?", "image": "a.png"})
