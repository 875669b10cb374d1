"""What a sync costs, how it ends when a side hangs, and what it does to completions under way."""

import time
from dataclasses import replace
from unittest import mock

import pytest
import torch

from nrl_api.errors import UserError
from nrl_trainer.actors.calls import gather
from nrl_trainer.actors.weight_sync import method_for
from nrl_trainer.rollout.manager import RolloutManager
from nrl_trainer.samples import Request
from tests.support.common import spec, tiny_model
from tests.support.trainer import naive, probes
from tests.support.trainer.batches import TEMPERATURE, groups, samples, training_sample
from tests.support.trainer.world import generate, pods

MIB = 2**20
BUCKET = 16 * MIB
APART = {"rollout": pods(1)}


@pytest.mark.slow
@pytest.mark.parity
@pytest.mark.parametrize("layers", [3, 30])
@pytest.mark.parametrize(
    ("backend", "layout", "engine", "method"),
    [
        ("megatron", {"tensor": 2}, "vllm", "broadcast"),
        ("fsdp", {}, "vllm", "ipc"),
        ("megatron", {}, "vllm", "checkpoint"),
    ],
    ids=["broadcast", "ipc", "checkpoint"],
)
def test_no_process_grows_by_more_than_two_buckets(world, tmp_path, layers, backend, layout, engine, method):
    """The models have 48 and 480 MiB."""
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 16}
    path = tiny_model(tmp_path / "model", num_hidden_layers=layers, **sizes)
    rollout = {"engine": engine, "weightSync": {"method": method, "bucketSize": "16Mi"}}
    trainer = world.trainer(path, 2, backend, layout, rollout=rollout, cluster={} if method == "ipc" else APART)
    with trainer.engines(tmp_path / "sync") as (rollouts, weights):
        assert sum(bucket.size for bucket in weights.buckets) == pytest.approx(layers * BUCKET, rel=0.01)
        actors = [*trainer.train_group.workers, *rollouts.engines]
        before = gather(actor.__ray_call__.remote(probes.reset_peak) for actor in actors)
        weights.update_engines(rollouts.engines, version=1)
        peaks = gather(actor.__ray_call__.remote(probes.peak) for actor in actors)
    growth = [peak - start for peak, start in zip(peaks, before, strict=True)]
    print(f"{method}, {layers} layers: ranks and engines grew by {[round(size / MIB, 1) for size in growth]} MiB")
    assert BUCKET / 2 < max(growth) <= 2 * BUCKET
    world.trainer(tiny_model(tmp_path / "small"), 2)  # Frees the large one.
    (path / "model.safetensors").unlink()


@pytest.mark.parity
@pytest.mark.slow
@pytest.mark.parametrize("backend", ["fsdp", "megatron"])
def test_taking_turns_on_one_device_in_bfloat16(world, model, tmp_path, backend):
    trainer = world.trainer(model("llama"), 1, backend, model={"dtype": "bfloat16"}, training={"learningRate": 0.01})
    with trainer.engines(tmp_path) as (rollouts, weights):
        for version in range(3):
            weights.update_engines(rollouts.engines, version)
            (completions,) = generate(rollouts, [[Request([3, 4], seed) for seed in range(8)]])
            weights.offload_engines(rollouts.engines)
            batch = [training_sample([3, 4], completion, (-1) ** at) for at, completion in enumerate(completions)]
            assert trainer.learn(batch).means["logprobGap"] < 0.05


@pytest.mark.slow
def test_a_sync_that_hangs_is_given_up(world, model, tmp_path):
    rollout = {"engine": "transformers", "weightSync": {"timeoutSeconds": 3, "method": "checkpoint"}}
    with world.trainer(model("llama"), rollout=rollout).engines(tmp_path) as (rollouts, weights):
        rollouts.engines[0].__ray_call__.remote(probes.hang)
        started = time.monotonic()
        with pytest.raises(UserError, match=r"the sync by checkpoint did not end in 3 s \(1 of 1 processes"):
            weights.update_engines(rollouts.engines, version=1)
        assert time.monotonic() - started < 5


@pytest.mark.parity
@pytest.mark.parametrize("engine", [pytest.param("vllm", marks=pytest.mark.slow), "transformers"])
def test_completions_under_way_go_on_through_a_sync_and_keep_their_oldest_version(world, model, tmp_path, engine):
    rollout = {"engine": engine, "maxStaleness": 1, "maxNewTokens": 100}
    trainer = world.trainer(model("llama"), rollout=rollout, cluster=APART, training={"learningRate": 0.01})
    trainer.learn(samples(groups()))
    requests = [Request([3, 4], seed) for seed in range(8)]
    stock = naive.load(model("llama"))
    with trainer.engines(tmp_path) as (rollouts, weights):
        gather([rollouts.engines[0].__ray_call__.remote(probes.submit_and_pause, requests, 3)])
        weights.update_engines(rollouts.engines, version=1)
        (completions,) = gather([rollouts.engines[0].__ray_call__.remote(probes.finish_paused_batch)])
    longest = max(completions, key=lambda completion: len(completion.tokens))
    gaps = (naive.logprobs(stock, [3, 4], longest.tokens, TEMPERATURE) - torch.tensor(longest.logprobs)).abs()
    assert gaps[:2].max() < 1e-4
    assert gaps[5:].mean() > 0.1
    assert {completion.weight_version for completion in completions} == {0}
    old_span, new_span = longest.version_spans
    assert (old_span.version, new_span.version) == (0, 1)
    assert old_span.tokens + new_span.tokens == len(longest.tokens)
    assert gaps[: old_span.tokens].max() < 1e-4 < gaps[old_span.tokens]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["broadcast", "checkpoint"])
def test_the_other_engines_do_the_work_of_one_that_dies_or_raises(world, model, tmp_path, method):
    rollout = {"engine": "transformers", "weightSync": {"method": method}}
    trainer = world.trainer(model("llama"), rollout=rollout, cluster={"rollout": pods(3)})
    batch = [[Request([3, 4 + row], seed, row) for seed in range(4)] for row in range(5)]
    with trainer.engines(tmp_path) as (rollouts, weights):
        pool = mock.Mock(**{"admit_loaded_engines.return_value": False})
        manager = RolloutManager(trainer.spec.rollout, rollouts, None, None, weight_sync=weights, pool=pool)
        manager.update_weights(0)
        expected = generate(rollouts, batch)

        rollouts.engines[1].__ray_call__.remote(probes.die_in, "update_weights")
        manager.update_weights(1)
        rollouts.engines[0].__ray_call__.remote(probes.raise_in, "step")
        assert generate(rollouts, batch) == [
            [replace(completion, weight_version=1) for completion in group] for group in expected
        ]
        assert len(rollouts.engines) == 1


@pytest.mark.parametrize(
    ("trainer", "rollout", "method"),
    [(8, None, "ipc"), (0, None, "ipc"), (8, 8, "broadcast"), (0, 0, "broadcast"), (8, 0, "checkpoint")],
)
def test_the_automatic_method(trainer, rollout, method):
    cluster = {"trainer": {"gpus": trainer}, "rollout": None if rollout is None else {"gpus": rollout}}
    assert method_for(spec(cluster=cluster)) == method
