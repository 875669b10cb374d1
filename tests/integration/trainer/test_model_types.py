"""FSDP2 beside transformers, for every type of model in the table."""

import shutil
from dataclasses import replace

import pytest
import torch

from nrl_api.errors import UserError
from nrl_trainer.backends.protocol import CheckpointContents, Packing
from nrl_trainer.driver import worker_configs
from nrl_trainer.engines.transformers_engine import TransformersEngine
from nrl_trainer.models.flops import ModelFlops
from nrl_trainer.models.pretrained import read_config
from nrl_trainer.samples import Completion, Request, Sample
from nrl_trainer.weights.buckets import Bucket
from nrl_trainer.weights.receiver import BucketSource
from tests.support.common import spec, tiny_model
from tests.support.trainer import model_types, naive
from tests.support.trainer.batches import TEMPERATURE, groups, samples
from tests.support.trainer.checking import checked_inputs
from tests.support.trainer.model_types import MODEL_TYPES
from tests.support.trainer.world import label

pytestmark = pytest.mark.parity

# Between them they have recurrent layers, sinks, a wrapper, and the path without packing.
QUICK = ("qwen3_next", "gpt_oss", "mistral3", "falcon")
SAME_NUMBERS = {"rtol": 0, "atol": 0, "check_dtype": False}  # `Trainer.whole` gives integers as floats too.
RECOMPUTING = {"recomputeActivations": True}


def cases(names):
    return [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in names]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model-types")
    return lambda model_type: model_types.build(folder, model_type)


def assert_gradients_match(trainer, path):
    """Compares all of them. A weight that the trainer has not loaded must have none in transformers either."""
    metrics_by_rank = trainer.backward(samples(groups()))
    loss, expected = naive.loss_and_gradients(path, groups(), TEMPERATURE)
    assert sum(metrics.loss for metrics in metrics_by_rank) == pytest.approx(loss, abs=1e-6)
    gradients = trainer.whole("grad")
    assert naive.norm(gradients) > 0.01
    unloaded = {name: torch.zeros_like(expected[name]) for name in expected.keys() - gradients.keys()}
    torch.testing.assert_close(gradients | unloaded, expected, rtol=1e-4, atol=1e-5)


def assert_logprobs_match(trainer, path, batch):
    model = naive.load(path)
    with torch.no_grad():
        expected = [naive.logprobs(model, sample.prompt, sample.completion.tokens, TEMPERATURE) for sample in batch]
    logprobs = trainer.train_group.compute_logprobs(batch, "policy", unit_size=2)
    torch.testing.assert_close([torch.tensor(values) for values in logprobs], expected, rtol=0, atol=1e-4)
    return logprobs


def assert_the_transformers_engine_follows(trainer, export):
    """Runs it in this process, and gives it the export's files as an update."""
    config = worker_configs.engine_config(trainer.spec, trainer.model, "float32")
    engine = TransformersEngine(replace(config, gpu=False))
    engine.start_update()
    for file in export.glob("*.safetensors"):
        engine.update_weights([BucketSource(Bucket({}, torch.float32), file)])
    engine.finish_update(1)
    prompt = list(range(3, 12))
    engine.add_requests({str(seed): Request(prompt, seed) for seed in range(6)})
    while not (completions := engine.step()):
        pass
    batch = [Sample(prompt, completion) for completion in completions.values()]
    from_trainer = trainer.train_group.compute_logprobs(batch, "policy")
    torch.testing.assert_close([sample.completion.logprobs for sample in batch], from_trainer, rtol=0, atol=1e-4)


def plain_samples():
    return [training_sample.sample for training_sample in samples(groups())]


@pytest.mark.parametrize("model_type", cases(MODEL_TYPES))
def test_a_model_is_trained_as_transformers_computes_it(world, tiny, tmp_path, model_type):
    path = tiny(model_type)
    assert checked_inputs(model={"name": str(path)}, rollout={"engine": "transformers"}).model.path == str(path)
    batch = plain_samples()
    assert ModelFlops.of(read_config(spec().model, str(path))).forward(batch, shares_prompts=False) > 0
    trainer = world.trainer(path, training=RECOMPUTING)
    assert trainer.train_group.config.packing is MODEL_TYPES[model_type].packing

    logprobs = assert_logprobs_match(trainer, path, batch)
    other_tokens = [token + 1 for token in batch[0].completion.tokens]
    other_first = replace(batch[0], completion=replace(batch[0].completion, tokens=other_tokens))
    changed = trainer.train_group.compute_logprobs([other_first, *batch[1:]], "policy", unit_size=2)
    assert changed[0] != pytest.approx(logprobs[0], abs=1e-3)
    torch.testing.assert_close(changed[1:], logprobs[1:], rtol=0, atol=1e-5)
    assert_gradients_match(trainer, path)

    trainer.learn(samples(groups()))
    trainer.train_group.export(tmp_path)
    shutil.copy(path / "config.json", tmp_path)
    torch.testing.assert_close(naive.stored(tmp_path), naive.stored(path) | trainer.whole(), **SAME_NUMBERS)
    assert assert_logprobs_match(trainer, tmp_path, batch) != logprobs
    assert_the_transformers_engine_follows(trainer, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_bfloat16_takes_no_path_that_float32_shows_to_be_wrong(world, tiny, model_type):
    trainer = world.trainer(tiny(model_type), model={"dtype": "bfloat16"})
    assert trainer.train_group.config.packing is MODEL_TYPES[model_type].packing
    assert 0 < trainer.learn(samples(groups())).grad_norm < torch.inf


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "layout"),
    [
        *((name, {}) for name in ("qwen3_5_moe", "nemotron_h", "gemma4", "llama4", "deepseek_v4", "hyperclovax")),
        ("nemotron", {}),  # Its trial of packing raises in the middle of a block.
        ("gpt_oss", {"context": 2}),
        ("gemma2", {"context": 2}),
        ("deepseek_v3", {"context": 2}),
    ],
    ids=label,
)
def test_two_ranks_agree_and_their_checkpoint_opens_on_one(world, tiny, tmp_path, model_type, layout):
    trainer = world.trainer(tiny(model_type), 2, "fsdp", layout)
    assert_gradients_match(trainer, tiny(model_type))
    trainer.learn(samples(groups())[:3])  # Without packing, one rank then has an empty micro-batch.
    trainer.save(tmp_path / "checkpoint", CheckpointContents(updates=1))
    saved = {kind: trainer.whole(kind) for kind in ("weight", "exp_avg")}
    trainer.train_group.export(tmp_path / "export")
    expected = naive.stored(tiny(model_type)) | saved["weight"]
    torch.testing.assert_close(naive.stored(tmp_path / "export"), expected, **SAME_NUMBERS)

    trainer = world.trainer(tiny(model_type))
    trainer.train_group.load(tmp_path / "checkpoint", CheckpointContents(updates=1))
    torch.testing.assert_close({kind: trainer.whole(kind) for kind in saved}, saved, rtol=0, atol=0)


@pytest.mark.parametrize("model_type", cases(["falcon", "mamba", "llama4", "gemma3", "qwen3_next"]))
def test_a_critic_has_a_value_for_each_token(world, tiny, model_type):
    trainer = world.trainer(tiny(model_type), algorithm={"name": "ppo"})
    assert trainer.train_group.config.packing is MODEL_TYPES[model_type].packing
    batch = [Sample([3, 4], Completion([5, 6, 7], [])), Sample([8], Completion([9], []))]
    assert trainer.train_group.compute_logprobs(batch, "critic") == [[0, 0, 0], [0]]


def test_the_driver_packs_for_the_slower_of_the_policy_and_the_critic(world, tiny, caplog):
    with caplog.at_level("INFO"):
        trainer = world.trainer(tiny("llama"), algorithm={"name": "ppo", "critic": {"model": str(tiny("falcon"))}})
    assert trainer.train_group.config.packing is Packing.NONE
    assert "one at a time through the model's own forward pass, since its attention cannot be replaced" in caplog.text
    (micro_batches,) = trainer.train_group.split(samples(groups()))
    assert {len(micro_batch) for micro_batch in micro_batches} == {1}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["deepseek_v3", "deepseek_v4"])
def test_a_bfloat16_export_rounds_no_routers_bias_and_no_table_of_experts(world, tiny, tmp_path, model_type):
    world.trainer(tiny(model_type), model={"dtype": "bfloat16"}).train_group.export(tmp_path)
    exported = naive.stored(tmp_path)
    routing = {
        name: tensor
        for name, tensor in naive.stored(tiny(model_type)).items()
        if name.endswith(("e_score_correction_bias", "gate.bias", "tid2eid"))
    }
    assert routing
    torch.testing.assert_close({name: exported[name] for name in routing}, routing, rtol=0, atol=0)


@pytest.mark.slow
def test_a_model_that_sees_later_tokens_is_refused(world, tmp_path):
    with pytest.raises(UserError, match=r"bert cannot be trained, since .* padded sample differ"):
        world.trainer(tiny_model(tmp_path, "bert"))
