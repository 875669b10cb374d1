"""Both backends and both engines run the model that quantized files, `configOverrides` or remote code stand for.

The reference is transformers, on a copy that has plain weights and an edited config.json.
"""

import json
from dataclasses import replace

import pytest
import torch

from nrl_trainer.driver import worker_configs
from nrl_trainer.engines.transformers_engine import TransformersEngine
from nrl_trainer.samples import Request
from tests.support.common import tiny_model, tiny_tokenizer
from tests.support.trainer import custom_model, model_types, models, naive, quantized
from tests.support.trainer.batches import TEMPERATURE, groups, samples
from tests.support.trainer.world import generate, label, pods

pytestmark = [pytest.mark.parity, pytest.mark.slow]

OVERRIDES = {"max_position_embeddings": 512, "rope_parameters": {"rope_theta": 20.0}}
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
    text_config["max_position_embeddings"] = 512
    text_config["rope_parameters"]["rope_theta"] = 20.0
    (reference / "config.json").write_text(json.dumps(config))
    return path, reference


def assert_logprobs_match(path, prompts, completions, logprobs):
    model = naive.load(path)
    with torch.no_grad():
        expected = [naive.logprobs(model, *pair, TEMPERATURE) for pair in zip(prompts, completions, strict=True)]
    torch.testing.assert_close([torch.tensor(values) for values in logprobs], expected, rtol=0, atol=2e-4)


def assert_the_trainer_computes(path, trainer):
    batch = [training_sample.sample for training_sample in samples(groups())]
    logprobs = trainer.train_group.compute_logprobs(batch, "policy")
    tokens = [sample.completion.tokens for sample in batch]
    assert_logprobs_match(path, [sample.prompt for sample in batch], tokens, logprobs)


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
    exported = export(trainer, tmp_path / "export")
    torch.testing.assert_close(naive.stored(exported), naive.stored(reference), rtol=0, atol=0, check_dtype=False)
    for folder in (reference, exported):
        assert_the_trainer_computes(folder, trainer)


def test_vllm_starts_with_it_and_takes_an_update(world, tmp_path):
    path, reference = checkpoint_and_reference(tmp_path, "gpt_oss")
    changes = {"model": {"configOverrides": OVERRIDES}, "training": {"learningRate": 0.01}}
    trainer = world.trainer(path, cluster={"rollout": pods(1)}, **changes)
    with trainer.engines(tmp_path / "sync") as (rollouts, weights):
        assert_the_engines_sample_from(reference, rollouts)  # It has had no update, as in a run without a trainer.
        trainer.learn(samples(groups()))
        weights.update_engines(rollouts.engines, 1)
        assert_the_engines_sample_from(export(trainer, tmp_path / "export"), rollouts)


def test_the_trainer_and_both_engines_run_a_models_own_code(world, tmp_path):
    def plain_llama(weights, name):
        """The same model, with its factor in the last norm."""
        weights["model.norm.weight"] = 3 * weights["model.norm.weight"]
        return quantized.save_copy(tiny_model(tmp_path / "llama"), tmp_path / name, weights, None)

    model = {"trustRemoteCode": True, "configOverrides": {"output_scale": 3.0}}
    path = custom_model.build(tmp_path / "scaled")
    trainer = world.trainer(path, model=model, training={"learningRate": 0.01})
    engine = TransformersEngine(worker_configs.engine_config(trainer.spec, trainer.model, "float32"))
    engine.add_requests({"only": Request(PROMPT, 0, stop=("never",))})
    while not (completions := engine.step()):
        pass
    completion = completions["only"]
    assert_logprobs_match(
        plain_llama(naive.stored(path), "before"), [PROMPT], [completion.tokens], [completion.logprobs]
    )

    with trainer.engines(tmp_path / "sync") as (rollouts, weights):
        trainer.learn(samples(groups()))
        reference = plain_llama(trainer.whole(), "after")
        assert_the_trainer_computes(reference, trainer)
        weights.update_engines(rollouts.engines, 1)
        assert_the_engines_sample_from(reference, rollouts)
