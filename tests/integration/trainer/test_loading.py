"""Both backends and both engines run the model that a quantized checkpoint and `configOverrides` stand for.

The reference is transformers, on a copy that has plain weights and an edited config.json.
"""

import json
from dataclasses import replace

import pytest
import torch

from nrl_trainer.samples import Request
from tests.support.common import tiny_tokenizer
from tests.support.trainer import model_types, models, naive, quantized
from tests.support.trainer.batches import TEMPERATURE, groups, samples
from tests.support.trainer.world import generate, label

pytestmark = [pytest.mark.parity, pytest.mark.slow]

OVERRIDES = {"rms_norm_eps": 0.01, "rope_parameters": {"rope_theta": 20.0}}
PROMPT = [3 + position % 40 for position in range(20)]


def checkpoint_and_reference(folder, model_type):
    if model_type == "gpt_oss":
        path = quantized.mxfp4_copy(model_types.build(folder, model_type), folder / "quantized")
    elif model_type == "mistral3":
        path = quantized.fp8_copy(model_types.build(folder, model_type), folder / "quantized")
    else:  # Its blocks do not divide the weights, and straddle the ranks' shards.
        path = quantized.fp8_copy(models.build(folder, model_type), folder / "quantized", [24, 40])
    reference = quantized.plain_copy(path, folder / "reference")
    config = json.loads((reference / "config.json").read_text())
    text_config = config.get("text_config", config)
    text_config["rms_norm_eps"] = 0.01
    text_config["rope_parameters"]["rope_theta"] = 20.0
    (reference / "config.json").write_text(json.dumps(config))
    return path, reference


def assert_logprobs_match(path, prompts, completions, logprobs):
    model = naive.load(path)
    with torch.no_grad():
        expected = [naive.logprobs(model, *pair, TEMPERATURE) for pair in zip(prompts, completions, strict=True)]
    torch.testing.assert_close([torch.tensor(values) for values in logprobs], expected, rtol=0, atol=2e-4)


def assert_the_engines_sample_from(path, rollouts):
    (completions,) = generate(rollouts, [[Request(PROMPT, seed) for seed in range(3)]])
    tokens = [completion.tokens for completion in completions]
    assert_logprobs_match(path, 3 * [PROMPT], tokens, [completion.logprobs for completion in completions])


def export(trainer, folder):
    trainer.train_group.export(folder)
    replace(trainer.model, tokenizer=tiny_tokenizer()).save_all_but_weights(folder, "float32")
    return folder


@pytest.mark.parametrize(
    ("model_type", "backend", "layout"),
    [
        ("qwen3_moe", "fsdp", {}),
        ("qwen3_moe", "megatron", {"tensor": 2}),
        ("gpt_oss", "fsdp", {}),
        ("mistral3", "fsdp", {}),
    ],
    ids=label,
)
def test_two_ranks_load_it_and_export_a_plain_model(world, tmp_path, model_type, backend, layout):
    path, reference = checkpoint_and_reference(tmp_path, model_type)
    overrides = {"text_config": OVERRIDES} if model_type == "mistral3" else OVERRIDES
    trainer = world.trainer(path, 2, backend, layout, model={"configOverrides": overrides})
    batch = [training_sample.sample for training_sample in samples(groups())]
    logprobs = trainer.train_group.compute_logprobs(batch, "policy")
    exported = export(trainer, tmp_path / "export")
    torch.testing.assert_close(naive.stored(exported), naive.stored(reference), rtol=0, atol=0, check_dtype=False)
    for folder in (reference, exported):
        prompts = [sample.prompt for sample in batch]
        assert_logprobs_match(folder, prompts, [sample.completion.tokens for sample in batch], logprobs)


@pytest.mark.parametrize(
    ("model_type", "engine", "lora"),
    [("gpt_oss", "vllm", None), ("qwen3_moe", "vllm", {"rank": 4}), ("qwen3_moe", "transformers", {"rank": 4})],
    ids=label,
)
def test_an_engine_starts_with_it_and_takes_an_update(world, tmp_path, model_type, engine, lora):
    path, reference = checkpoint_and_reference(tmp_path, model_type)
    model = {"configOverrides": OVERRIDES, "lora": lora}
    trainer = world.trainer(path, 1, model=model, rollout={"engine": engine}, training={"learningRate": 0.01})
    with trainer.engines(tmp_path / "sync") as (rollouts, weights):
        if not weights.in_turns:  # It has had no update, as in a run without a trainer.
            assert_the_engines_sample_from(reference, rollouts)
        trainer.learn(samples(groups()))
        exported = export(trainer, tmp_path / "export")
        weights.update_engines(rollouts.engines, 1)
        assert_the_engines_sample_from(exported, rollouts)
