"""Vision-language models on real ranks and engines, beside transformers with a sample at a time."""

import shutil
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from transformers import AutoModelForImageTextToText

from nrl_api.errors import UserError
from nrl_trainer.actors.calls import gather
from nrl_trainer.algorithms.objectives import TrainingSample
from nrl_trainer.backends.packed_batch import PackedBatch
from nrl_trainer.backends.protocol import CheckpointContents
from nrl_trainer.experience import Episode, Example, Group, Prompt
from nrl_trainer.hub import weight_files
from nrl_trainer.models import pretrained
from nrl_trainer.models.vision_inputs import VisionInputs
from nrl_trainer.preflight.parallelism import checked_config
from nrl_trainer.samples import Completion, Request, Sample
from tests.support.common import spec
from tests.support.trainer import naive, vision_models
from tests.support.trainer.batches import TEMPERATURE
from tests.support.trainer.vision_models import FAMILIES, PLACEHOLDER, Stock, picture
from tests.support.trainer.world import generate, label

pytestmark = pytest.mark.parity
slow = partial(pytest.param, marks=pytest.mark.slow)
IMAGE_A = picture(0)
IMAGE_B = picture(1)
TALL_IMAGE = picture(2, (16, 40))
IMAGES_BY_SAMPLE = [(IMAGE_A,), (), (TALL_IMAGE, IMAGE_B), (IMAGE_A,), (), ()]


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    return partial(vision_models.build, tmp_path_factory.mktemp("vision"))


def make_sample(stock, images, index=0):
    """A sample whose completion has a placeholder that stands for no image."""
    tokens = [7 + index, PLACEHOLDER, *range(10, 12 + index), 1]
    return Sample(stock.prompt(images), Completion(tokens, [-3.0] * len(tokens), temperature=TEMPERATURE), images)


def training_samples(stock):
    samples = [make_sample(stock, images, index) for index, images in enumerate(IMAGES_BY_SAMPLE)]
    return [
        TrainingSample(sample, 0.05, [index - 2.2] * len(sample.completion.tokens))
        for index, sample in enumerate(samples)
    ]


def stock_logprobs(stock, sample):
    return stock.logprobs(sample.prompt, sample.completion.tokens, sample.images, sample.completion.temperature)


@pytest.mark.parametrize("family", [FAMILIES[0], *map(slow, FAMILIES[1:])])
def test_packed_logprobs_are_the_stock_models(world, vlm, family):
    stock = Stock(vlm(family))
    micro_batch = [weighted.sample for weighted in training_samples(stock)]
    trainer_logprobs = torch.tensor(
        [
            value
            for row in world.trainer(vlm(family)).train_group.compute_logprobs(micro_batch, "policy")
            for value in row
        ]
    )
    torch.testing.assert_close(
        trainer_logprobs, torch.cat([stock_logprobs(stock, sample) for sample in micro_batch]), rtol=0, atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl_moe", "gemma3"])
def test_files_that_transformers_saved_load_like_the_released_ones(world, vlm, tmp_path, family):
    path = shutil.copytree(vlm(family), tmp_path / "saved")
    stock = Stock(vlm(family))
    saved_model = AutoModelForImageTextToText.from_config(stock.model.config)
    saved_model.load_state_dict(stock.model.state_dict())
    saved_model.save_pretrained(path)
    assert weight_files.stored_shapes(path) != weight_files.stored_shapes(vlm(family))

    trainer = world.trainer(path, 2, rollout={"engine": "vllm"})
    request = Request(stock.prompt((IMAGE_A,)), 0, images=(IMAGE_A,))
    with trainer.engines(tmp_path / "sync") as (rollouts, weights):
        for version in range(2):  # First with the files' weights, and then with the trainer's.
            if version:
                weights.update_engines(rollouts.engines, version)
            else:
                gather(engine.wake.remote("kv_cache") for engine in rollouts.engines)
            ((completion,),) = generate(rollouts, [[request]])
            expected = stock_logprobs(stock, Sample(request.prompt, completion, request.images))
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=2e-4)


def test_a_float32_export_of_a_bfloat16_model_loads_in_float32(vlm, tmp_path):
    """The language model and the tower each have a `dtype` of their own in the config."""
    base = shutil.copytree(vlm("qwen2_5_vl"), tmp_path / "base")
    AutoModelForImageTextToText.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)
    export = shutil.copytree(vlm("qwen2_5_vl"), tmp_path / "export")
    pretrained.Pretrained(str(base), None, [1], 128, spec().model).save_all_but_weights(export, "float32")
    loaded = AutoModelForImageTextToText.from_pretrained(export)
    assert {weight.dtype for weight in loaded.parameters()} == {torch.float32}


def test_only_prompts_without_images_are_shared():
    samples = [
        Sample([3, 4, 5], Completion([6], []), images) for images in [(), (), (IMAGE_A,), (IMAGE_A,), (IMAGE_B,)]
    ]
    packed = PackedBatch.of(samples, share_prompts=True)
    assert packed.prefixes == [None, 0, 0, None, None, None]
    assert packed.images == [(), (), (), (IMAGE_A,), (IMAGE_A,), (IMAGE_B,)]


def test_a_model_whose_images_would_be_misplaced_is_refused(world, vlm):
    def check_with_plain_positions(rank):
        def plain(_, tokens, *__):
            return torch.arange(len(tokens), device=tokens.device).expand(3, 1, -1)

        with mock.patch.object(VisionInputs, "_positions", plain):
            rank.reset()

    with pytest.raises(UserError, match="qwen3_vl cannot be trained, since the log-probs of a packed sample differ"):
        world.trainer(vlm("qwen3_vl")).each(check_with_plain_positions)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"training": {"backend": "megatron"}}, "spec.training.backend: megatron cannot train .* qwen3_vl; use fsdp"),
        ({"algorithm": {"name": "ppo", "critic": {"model": "a/b"}}}, "spec.algorithm.critic.model: .* takes images"),
        ({"model": {"lora": {"targets": ["qkv"]}}}, "targets: qkv is not a linear layer within the language model"),
    ],
)
def test_other_combinations_are_refused_by_name(vlm, changes, words):
    with pytest.raises(UserError, match=words):
        checked_config(spec(**changes), str(vlm("qwen3_vl")))


@pytest.mark.parametrize(
    ("family", "ranks", "layout", "budget"),
    [
        ("qwen3_vl", 2, {}, 1),  # Each sample goes alone, so one rank has images while the other has none.
        *(slow(family, 2, {}, 1) for family in FAMILIES[1:]),
        *(slow(family, 2, {"context": 2}, 30) for family in FAMILIES if not family.startswith("qwen3_5")),
        *(slow(family, 1, {}, 4096) for family in FAMILIES),
    ],
    ids=label,
)
def test_gradients_are_the_stock_models(world, vlm, tmp_path, family, ranks, layout, budget):
    stock = Stock(vlm(family))
    training = {"maxTokensPerDevice": budget, "recomputeActivations": bool(layout)}
    trainer = world.trainer(vlm(family), ranks, "fsdp", layout, training=training)
    batch = training_samples(stock)
    batch = [replace(weighted, sample=_as_sampled(stock, weighted.sample)) for weighted in batch]
    metrics_by_rank = trainer.backward(batch)
    loss = 0
    for weighted in batch:
        logprobs = stock_logprobs(stock, weighted.sample)
        loss = (
            loss
            - weighted.loss_weight * ((logprobs - logprobs.detach()).exp() * torch.tensor(weighted.advantages)).sum()
        )
    loss.backward()
    for parameter in stock.model.parameters():
        parameter.data = parameter.grad
    naive.save(stock.model, tmp_path)
    assert sum(metrics.loss for metrics in metrics_by_rank) == pytest.approx(loss.item(), abs=1e-4)
    torch.testing.assert_close(trainer.whole("grad"), naive.stored(tmp_path), rtol=1e-3, atol=2e-5)


def _as_sampled(stock, sample):
    return replace(sample, completion=replace(sample.completion, logprobs=stock_logprobs(stock, sample).tolist()))


def batch_of(stock, name, image):
    one, other = (make_sample(stock, (image,), index) for index in range(2))
    if name in ("sft", "dpo"):
        return [], [Example("", (one, other)[: 1 + (name == "dpo")])]
    episodes = [Episode((one,), "", reward=1), Episode((other,), "", reward=0)]
    return [Group(Prompt("", "", one.prompt, {}, images=(image,)), episodes)], []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sft", "dpo", "grpo", "ppo"])
def test_another_image_changes_the_loss(world, vlm, name):
    """It compares the second step, since DPO's first loss is always log 2, and a critic's first values are zero."""
    stock = Stock(vlm("qwen2_5_vl"))
    losses = []
    # In a batch's first update every ratio is 1, and the policy's loss is of the advantages alone.
    algorithm = {"name": name} | ({"updates": {"passes": 2}} if name == "grpo" else {})
    for image in (IMAGE_A, IMAGE_A, IMAGE_B):
        trainer = world.trainer(vlm("qwen2_5_vl"), 2, algorithm=algorithm)
        trainer.step(*batch_of(stock, name, IMAGE_A))
        metrics = trainer.step(*batch_of(stock, name, image))
        losses.append(metrics["valueLoss" if name == "ppo" else "loss"])
    assert losses[0] == losses[1] != pytest.approx(losses[2], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["full", "lora"])
def test_a_checkpoint_from_before_the_first_image_resumes_exactly(world, vlm, tmp_path, lora):
    stock = Stock(vlm("idefics3"))
    model = {"dtype": "bfloat16", "lora": lora}
    start = partial(world.trainer, vlm("idefics3"), 2, model=model, training={"maxTokensPerDevice": 1})
    trainer = start()
    trainer.learn([weighted for weighted in training_samples(stock) if not weighted.sample.images])
    trainer.save(tmp_path, CheckpointContents(updates=1))
    undisturbed = trainer.learn(training_samples(stock))
    weights = trainer.whole()
    trainer = start()
    trainer.train_group.load(tmp_path, CheckpointContents(updates=1))
    assert trainer.learn(training_samples(stock)) == undisturbed
    torch.testing.assert_close(trainer.whole(), weights, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["transformers", "vllm"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["full", "lora"])
def test_engines_and_the_export_follow_the_trainer(world, vlm, tmp_path, lora, family, engine):
    path = vlm(family)
    stock = Stock(vlm(family))
    trainer = world.trainer(path, 1, model={"lora": lora}, rollout={"engine": engine}, training={"learningRate": 0.01})
    seeds = range(48)  # Enough that some completion has an image's placeholder in it.
    groups = [
        [Request(stock.prompt(images), seed, images=images) for seed in seeds]
        for images in [*IMAGES_BY_SAMPLE[:3], (IMAGE_B,)]
    ]
    requests = [request for group in groups for request in group]
    rounds = []
    with trainer.engines(tmp_path / "sync") as (rollouts, weights):
        for version in range(2):
            if version:
                trainer.learn(training_samples(stock))
            weights.update_engines(rollouts.engines, version)
            completions = [completion for group in generate(rollouts, groups) for completion in group]
            samples = [
                Sample(request.prompt, completion, request.images)
                for request, completion in zip(requests, completions, strict=True)
            ]
            rounds.append((samples, trainer.train_group.compute_logprobs(samples, "policy")))
    for samples, trainer_logprobs in rounds:
        torch.testing.assert_close(
            [sample.completion.logprobs for sample in samples], trainer_logprobs, rtol=0, atol=2e-4
        )
    assert any(
        PLACEHOLDER in sample.completion.tokens[:-1] and sample.images for samples, _ in rounds for sample in samples
    )

    trainer.train_group.export(tmp_path / "export")
    trainer.model.save_all_but_weights(tmp_path / "export", "float32")
    exported = Stock(tmp_path / "export")
    last = rounds[-1][0][0]
    assert exported.prompt(last.images) == last.prompt
    assert stock_logprobs(exported, last).tolist() == pytest.approx(last.completion.logprobs, abs=2e-4)
    assert stock_logprobs(stock, last).tolist() != pytest.approx(last.completion.logprobs, abs=0.05)
