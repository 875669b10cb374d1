"""What holds for both backends, and between them."""

from dataclasses import replace

import pytest
import torch

from nrl_trainer.actors.train_group import UpdateResult
from nrl_trainer.backends.protocol import CheckpointContents
from tests.support.trainer import naive, probes
from tests.support.trainer.batches import TEMPERATURE, groups, samples
from tests.support.trainer.world import label

pytestmark = pytest.mark.parity
both_backends = pytest.mark.parametrize("backend", ["fsdp", "megatron"])


def learn(trainer, seeds):
    updates = [trainer.learn(samples(groups(seed))) for seed in seeds]
    return torch.tensor([[update.loss, update.grad_norm, update.means["logprobGap"]] for update in updates])


@pytest.mark.parametrize("name", ["llama", pytest.param("qwen3_moe", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("backend", "ranks", "layout"),
    [
        ("fsdp", 1, {}),
        ("fsdp", 2, {}),
        ("fsdp", 2, {"context": 2}),
        ("megatron", 1, {}),
        ("megatron", 2, {}),
        ("megatron", 2, {"tensor": 2}),
        ("megatron", 2, {"pipeline": 2}),
    ],
    ids=label,
)
def test_three_steps_match_adam_with_clipping(world, model, name, backend, ranks, layout):
    """On-policy, GRPO's loss does not depend on the weights. The gap to made-up log-probs does."""
    stock = naive.load(model(name))
    expected = []
    adam = torch.optim.Adam(stock.parameters(), lr=1e-3)
    for seed in range(3):
        adam.zero_grad()
        loss = naive.loss(stock, groups(seed), TEMPERATURE)
        loss.backward()
        plain_samples = [weighted.sample for weighted in samples(groups(seed))]
        logprobs = [
            naive.logprobs(stock, sample.prompt, sample.completion.tokens, TEMPERATURE) for sample in plain_samples
        ]
        norm = torch.nn.utils.clip_grad_norm_(stock.parameters(), 0.5).item()
        expected.append([loss.item(), norm, -torch.cat(logprobs).mean().item()])
        adam.step()
        assert norm > 0.5
    trainer = world.trainer(model(name), ranks, backend, layout, training={"maxGradNorm": 0.5})
    torch.testing.assert_close(learn(trainer, range(3)), torch.tensor(expected), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("llama", (2, "megatron", {"tensor": 2}), (2, "megatron", {"pipeline": 2})),
        ("llama", (2, "megatron", {"pipeline": 2}), (2, "megatron", {})),
        pytest.param(
            "qwen2", (2, "megatron", {}), (4, "megatron", {"tensor": 2, "pipeline": 2}), marks=pytest.mark.slow
        ),
        ("qwen3_moe", (2, "megatron", {"expert": 2}), (2, "megatron", {"tensor": 2})),
        pytest.param("qwen3_moe", (4, "megatron", {"expert": 2}), (1, "megatron", {}), marks=pytest.mark.slow),
        ("qwen3_moe", (2, "fsdp", {}), (2, "megatron", {"expert": 2})),
        ("qwen3", (2, "megatron", {"tensor": 2}), (2, "fsdp", {"context": 2})),
    ],
    ids=lambda value: f"{value[1]}{value[0]}-{label(value[2])}" if isinstance(value, tuple) else None,
)
def test_a_checkpoint_resumes_under_another_layout(world, model, tmp_path, name, first, second):
    trainer = world.trainer(model(name), *first)
    learn(trainer, range(2))
    trainer.save(tmp_path, CheckpointContents(updates=2))
    saved = {kind: trainer.whole(kind) for kind in ("weight", "exp_avg", "exp_avg_sq")}
    undisturbed = learn(trainer, range(2, 5))

    trainer = world.trainer(model(name), *second)
    trainer.train_group.load(tmp_path, CheckpointContents(updates=2))
    torch.testing.assert_close({kind: trainer.whole(kind) for kind in saved}, saved, rtol=0, atol=0)
    torch.testing.assert_close(learn(trainer, range(2, 5)), undisturbed, rtol=1e-4, atol=1e-6)


@both_backends
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_background_save_brings_back_every_bit_but_not_the_old_learning_rate(world, model, tmp_path, backend, dtype):
    def start(lr):
        return world.trainer(model("llama"), 2, backend, model={"dtype": dtype}, training={"learningRate": lr})

    trainer = start(0.01)
    learn(trainer, [0])
    saved = trainer.whole()
    trainer.each(probes.hold_the_writer)
    trainer.train_group.begin_save(tmp_path, CheckpointContents(updates=1), len, copy=True)
    learn(trainer, [1])
    assert trainer.train_group.save_result(wait=False) is None
    trainer.each(probes.free_the_writer)
    assert trainer.train_group.save_result(wait=True).error is None
    assert (tmp_path / "__1_2.distcp").exists()
    for lr, expected in ((0.01, trainer.whole()), (0, saved)):
        trainer = start(lr)
        trainer.train_group.load(tmp_path, CheckpointContents(updates=1))
        learn(trainer, [1])
        torch.testing.assert_close(trainer.whole(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("backend", "layout"), [("fsdp", {}), ("megatron", {"tensor": 2}), ("megatron", {"pipeline": 2})], ids=label
)
@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_bfloat16_computes_nearly_the_same_and_keeps_float32_weights(world, model, name, backend, layout):
    trainer = world.trainer(model(name), 2, backend, layout, model={"dtype": "bfloat16"})
    trainer.backward(samples(groups()))
    actual = trainer.whole("grad")
    _, expected = naive.loss_and_gradients(model(name), groups(), TEMPERATURE)
    # Rounding can send a token to another expert.
    bound = 0.25 if name == "qwen3_moe" else 0.05
    assert 1e-4 < naive.norm({key: actual[key] - expected[key] for key in expected}) / naive.norm(expected) < bound
    torch.testing.assert_close(trainer.whole(), naive.stored(model(name)), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("backend", "layout"),
    [("fsdp", {"context": 2}), *(("megatron", {kind: 2}) for kind in ("tensor", "pipeline", "expert"))],
    ids=label,
)
def test_recomputing_keeps_less_and_changes_no_gradient(world, model, backend, layout):
    kept = []
    gradients = []
    for recompute in (False, True):
        trainer = world.trainer(model("qwen3_moe"), 2, backend, layout, training={"recomputeActivations": recompute})
        kept.append(trainer.backward(samples(groups()), probes.bytes_kept_for_backward)[0])
        gradients.append(trainer.whole("grad"))
    assert 0 < kept[1] < kept[0] / 2
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-6)


@both_backends
def test_importance_weights_match_the_naive_reference(world, model, backend):
    trainer = world.trainer(model("llama"), 2, backend, algorithm={"importanceCap": 1.5})
    update = UpdateResult.from_ranks(trainer.backward(samples(groups(), sampled=-6.0)))
    loss, gradients = naive.loss_and_gradients(model("llama"), groups(), TEMPERATURE, sampled=-6.0, cap=1.5)
    assert 0.1 < update.means["cappedShare"] < 0.9
    assert update.loss == pytest.approx(loss, abs=1e-6)
    torch.testing.assert_close(trainer.whole("grad"), gradients, rtol=1e-4, atol=5e-6)


@both_backends
def test_an_update_whose_gradient_is_not_finite_leaves_no_trace(world, model, backend):
    """Only one sample is bad, so only one of the two ranks meets it."""
    trainer = world.trainer(model("llama"), 2, backend)
    undisturbed = learn(trainer, range(3))
    weights = trainer.whole()

    trainer = world.trainer(model("llama"), 2, backend)
    first, *rest = samples(groups())
    disturbed = []
    for seed in range(3):
        assert trainer.learn([replace(first, loss_weight=float("inf")), *rest]).skipped
        disturbed.append(learn(trainer, [seed]))
    assert torch.cat(disturbed).equal(undisturbed)
    torch.testing.assert_close(trainer.whole(), weights, rtol=0, atol=0)


@both_backends
def test_weights_that_are_not_finite_fail_at_once(world, model, backend):
    trainer = world.trainer(model("llama"), 1, backend)
    trainer.each(lambda rank: rank.model_state.policy.shards()[0].tensor.fill_(float("nan")).shape)
    trainer.each(lambda rank: rank.model_state.policy.sync_model_params())
    with pytest.raises(FloatingPointError, match="weights of the policy are not finite"):
        trainer.learn(samples(groups()))


@both_backends
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_offloading_frees_the_device_and_changes_no_step(world, model, backend, dtype):
    def start():
        return world.trainer(model("qwen3_moe"), 2, backend, model={"dtype": dtype})

    undisturbed = learn(start(), range(3))
    trainer = start()
    for seed in range(3):
        weights = trainer.whole()
        for bytes_left in trainer.each(probes.offload, False):
            assert bytes_left["weights"] > 0
            assert bytes_left["scratch"] == 0
        torch.testing.assert_close(trainer.whole(), weights, rtol=0, atol=0)
        assert trainer.each(probes.offload, True) == [{"weights": 0, "moments": 0, "scratch": 0}] * 2
        torch.testing.assert_close(learn(trainer, [seed])[0], undisturbed[seed], rtol=1e-6, atol=1e-7)
