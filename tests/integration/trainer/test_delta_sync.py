"""A sync of only the changed weights leaves the same bits in an engine as a whole one."""

import logging

import pytest

from nrl_api.errors import UserError
from nrl_trainer.actors.calls import gather
from tests.support.trainer import probes
from tests.support.trainer.batches import groups, samples
from tests.support.trainer.world import label, pods

SLOW = pytest.mark.slow


def delta_trainer(world, path, ranks=1, backend="fsdp", layout=None, engine="transformers", engines=1, **sync):
    return world.trainer(
        path,
        ranks,
        backend,
        layout,
        model={"dtype": "bfloat16"},
        training={"learningRate": 1e-6},
        rollout={"engine": engine, "weightSync": {"delta": True} | sync},
        cluster={"rollout": pods(engines)},
    )


def weights_of(engine):
    return gather([engine.__ray_call__.remote(probes.engine_weights)])[0]


def learn_and_sync(trainer, weights, engines, version):
    """Returns the share of the model's bytes that the sync has sent."""
    trainer.learn(samples(groups()))
    weights.update_engines(engines, version)
    return weights.sent_bytes / sum(bucket.size for bucket in weights.buckets)


@pytest.mark.parity
@pytest.mark.parametrize(
    ("family", "ranks", "backend", "layout", "engine", "method"),
    [
        ("llama", 2, "fsdp", {}, "transformers", "broadcast"),
        pytest.param("qwen3_moe", 2, "fsdp", {}, "vllm", "checkpoint", marks=SLOW),
        pytest.param("llama", 2, "megatron", {"tensor": 2}, "vllm", "broadcast", marks=SLOW),
        pytest.param("qwen3_moe", 2, "megatron", {"pipeline": 2}, "transformers", "checkpoint", marks=SLOW),
    ],
    ids=label,
)
def test_patches_leave_the_bits_that_a_new_engine_gets_whole(
    world, model, tmp_path, family, ranks, backend, layout, engine, method
):
    trainer = delta_trainer(world, model(family), ranks, backend, layout, engine, engines=2, method=method)
    with trainer.engines(tmp_path) as (rollouts, weights):
        patched, new = rollouts.engines
        weights.update_engines([patched], version=0)
        learn_and_sync(trainer, weights, [patched], version=1)
        after_the_trial = weights_of(patched)
        shares = [learn_and_sync(trainer, weights, [patched], version) for version in (2, 3, 4)]
        print(f"The syncs sent these shares of the bytes: {shares}")
        assert max(shares) < 0.3
        after_patches = weights_of(patched)
        assert after_patches != after_the_trial

        weights.update_engines([patched, new], version=4)
        assert weights_of(new) == after_patches

        weights.update_engines([patched, new], version=4)  # Nothing has changed, so the patches are empty.
        assert weights_of(new) == after_patches

        assert learn_and_sync(trainer, weights, [patched, new], version=5) < 0.3
        assert weights_of(new) == weights_of(patched) != after_patches


@SLOW
def test_a_step_that_changes_most_weights_is_sent_whole_and_the_next_is_patched_again(world, model, tmp_path):
    trainer = delta_trainer(world, model("llama"))
    with trainer.engines(tmp_path) as (rollouts, weights):
        for version in (1, 2):
            learn_and_sync(trainer, weights, rollouts.engines, version)
        objective = trainer.learner.policy_gradient_objective()
        trainer.train_group.train_step(samples(groups()), objective, 0.01)
        assert learn_and_sync(trainer, weights, rollouts.engines, version=3) == 1
        assert learn_and_sync(trainer, weights, rollouts.engines, version=4) < 0.3


@SLOW
@pytest.mark.parametrize("delta", [None, True])
def test_the_trial_finds_a_loader_that_patches_would_corrupt(world, model, tmp_path, caplog, delta):
    caplog.set_level(logging.INFO)
    trainer = delta_trainer(world, model("llama"), delta=delta)
    with trainer.engines(tmp_path) as (rollouts, weights):
        (engine,) = rollouts.engines
        gather([engine.__ray_call__.remote(probes.negate_after_loading, "model.layers.0.mlp.up_proj.weight")])
        weights.update_engines([engine], version=0)
        if delta:
            with pytest.raises(UserError, match="delta: the engine cannot load patches"):
                learn_and_sync(trainer, weights, [engine], version=1)
            return
        learn_and_sync(trainer, weights, [engine], version=1)
        assert "cannot load patches" in caplog.text
        after_the_trial = weights_of(engine)
        weights.update_engines([engine], version=1)
        assert weights_of(engine) == after_the_trial
        assert learn_and_sync(trainer, weights, [engine], version=2) == 1
