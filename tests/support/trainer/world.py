"""Real ranks and engines on a local Ray, on GPUs if there are any. Ranks are slow to start, so tests share them."""

import os
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from unittest import mock

import pytest
import ray
import torch

from nrl_api.names import ray_resource
from nrl_api.protocol.job_config import TRAINER_ENVIRONMENT
from nrl_api.schema.quantity import in_bytes
from nrl_api.spec.pods import Workers
from nrl_api.spec.presets import OFFLINE
from nrl_operator.manifests.merge import merge
from nrl_trainer.actors import placement
from nrl_trainer.actors.calls import gather
from nrl_trainer.actors.engine_worker import EngineWorker
from nrl_trainer.actors.train_group import TrainGroup
from nrl_trainer.actors.train_worker import TrainWorker
from nrl_trainer.actors.weight_sync import WeightSynchronizer
from nrl_trainer.algorithms.registry import AlgorithmFns
from nrl_trainer.checkpointing.train_state import TrainState
from nrl_trainer.driver import start_workers, worker_configs
from nrl_trainer.driver.learner import Learner
from nrl_trainer.experience import LengthLimit
from nrl_trainer.models.pretrained import Pretrained
from nrl_trainer.preflight import memory_plan
from nrl_trainer.rollout.router import EngineRouter
from tests.support.common import CHECKOUT, spec
from tests.support.trainer import probes
from tests.support.trainer.batches import TEMPERATURE

GPUS = torch.cuda.device_count()
STOPS = [1, 5, 6]


def needs(library):
    if not find_spec(library):
        pytest.skip(f"{library} is not installed")


def label(value):
    """A layout in a test's name."""
    if isinstance(value, dict):
        return "-".join(f"{kind}{size}" for kind, size in value.items()) or "data"
    return None


def slow_but_for_two_families(cases):
    """Each case begins with a family and a number of ranks. A dense and an MoE family on up to two ranks stay quick."""
    return [
        pytest.param(*case, marks=[] if case[0] in ("llama", "qwen3_moe") and case[1] <= 2 else [pytest.mark.slow])
        for case in cases
    ]


@contextmanager
def local_ray(gpus=GPUS):
    exact = {"NVIDIA_TF32_OVERRIDE": "0", "TRITON_F32_DEFAULT": "ieee"}
    with mock.patch.dict(
        os.environ,
        TRAINER_ENVIRONMENT
        | exact
        | {"PYTHONPATH": os.pathsep.join(str(CHECKOUT / part) for part in ("", "crds", "trainer"))},
    ):
        resources = {ray_resource(role): 64 for role in ("trainer", "rollout")}
        ray.init("local", num_gpus=gpus, resources=resources, include_dashboard=False, object_store_memory=2**28)
        try:
            assert ray.util.get_node_ip_address() == "127.0.0.1"
            yield
        finally:
            ray.shutdown()


def pods(count):
    return {"gpus": count} if GPUS else {"replicas": count}


def release(placed):
    for worker in placed:
        ray.kill(worker.actor)
    ray.util.remove_placement_group(placed[0].strategy.placement_group)


def assemble(shards):
    """Puts the ranks' pieces together. Each number must come once, and its duplicates must agree."""
    shards = list(shards)
    tensors = {shard.name: torch.full(shard.global_shape, torch.nan) for shard in shards}
    for shard in sorted(shards, key=lambda shard: shard.is_replica):
        place = tensors[shard.name][shard.slices]
        if shard.is_replica:
            torch.testing.assert_close(torch.tensor(shard.tensor).float(), place, rtol=1e-5, atol=1e-7)
        else:
            assert place.isnan().all()
            place.copy_(torch.tensor(shard.tensor))
    return tensors


def generate(router, groups, rotation=0):
    """Returns the engines' completions, by group."""
    submission = router.submit(groups, rotation)
    while (completions := router.take(submission)) is None:
        router.poll([submission], seconds=0.25)
    return completions


class World:
    def __init__(self):
        self._groups = {}

    def ranks(self, count):
        if 0 < GPUS < count:
            pytest.skip(f"needs {count} GPUs")
        if count not in self._groups:
            if GPUS:
                self.release()
            self._groups[count] = placement.fill_pods(
                TrainWorker, "trainer", Workers.model_validate(pods(count)), gpus_each=1
            )
            gather(start_workers.join_process_group(self._groups[count]))
        return self._groups[count]

    def release(self):
        while self._groups:
            release(self._groups.popitem()[1])

    def trainer(self, path, ranks=1, backend="fsdp", layout=None, gpu_bytes=None, **changes):
        """Takes the place of the last one with as many ranks. `gpu_bytes` plans memory for GPUs of that size."""
        if backend == "megatron":
            needs("megatron")
        base = {
            "model": {"dtype": "float32"},
            "training": {"backend": backend, "learningRate": 1e-3, "parallelism": layout or {}},
            "rollout": {"temperature": TEMPERATURE, "maxNewTokens": 12, "weightSync": {"bucketSize": "0.125Mi"}},
            "cluster": {"trainer": pods(ranks)},
        }
        algorithm = changes.get("algorithm", {})
        offline = {"rollout": None, "rewards": None} if algorithm.get("name") in OFFLINE else {}
        if not offline and "importanceCap" not in algorithm:
            base["algorithm"] = {"importanceSampling": "none"}  # The samples' log-probs are made up, and no engine's.
        run_spec = spec(**merge(base, changes) | offline)
        model = Pretrained(str(path), None, STOPS, 128, run_spec.model)
        plan = (
            memory_plan.for_gpus(run_spec, worker_configs.model_shape(model), gpu_bytes)
            if gpu_bytes
            else memory_plan.minimal(run_spec)
        )
        return Trainer(self.ranks(ranks), run_spec, model, plan)


class Trainer:
    def __init__(self, placed, spec, model, plan=None):
        self.placed = placed
        self.spec = spec
        self.model = model
        self.plan = plan
        self.state = TrainState()
        critic = replace(model, path=spec.algorithm.critic.model or model.path) if spec.algorithm.has_critic else None
        config = worker_configs.backend_config(spec, model, spec.model.dtype, critic, plan)
        ranks = [worker.actor for worker in placed]
        gather(rank.__ray_call__.remote(probes.forget_backend) for rank in ranks)
        bucket = in_bytes(spec.rollout.weight_sync.bucket_size)
        self.train_group = TrainGroup.of(config, ranks, gather(rank.start.remote(config, bucket) for rank in ranks))
        limit = LengthLimit(spec.rollout.max_new_tokens)
        self.learner = Learner(spec, AlgorithmFns.load(spec.algorithm), self.train_group, limit, spec.training.steps)

    def learn(self, training_samples):
        return self.train_group.train_step(
            training_samples, self.learner.policy_gradient_objective(), self.spec.training.learning_rate
        )

    def step(self, groups, examples=()):
        """Has the learner take the step after `state`, moves that on, and returns the step's metrics."""
        result = self.learner.train(groups, examples, self.state)
        state = self.state.with_updates(result.policy_updates, result.critic_updates)
        self.state = replace(state, step=state.step + 1)
        return result.metrics

    def each(self, probe, *arguments):
        return gather(rank.__ray_call__.remote(probe, *arguments) for rank in self.train_group.workers)

    def backward(self, training_samples, probe=probes.backward):
        """Leaves the gradient unapplied. Returns what the probe does on each rank."""
        return self.each(probe, self.train_group.split(training_samples), self.learner.policy_gradient_objective())

    def save(self, folder, contents):
        self.train_group.begin_save(folder, contents, len, copy=False)
        assert self.train_group.save_result(wait=True).error is None

    def whole(self, part="weight", which="policy"):
        return assemble(piece for held in self.each(probes.shards, part, which) for piece in held)

    @contextmanager
    def engines(self, folder):
        """Yields them with their sync, as `start_workers` would."""
        rollout = self.spec.rollout
        apart = self.spec.cluster.rollout
        needs(rollout.engine)
        if GPUS and self.spec.cluster.gpus > GPUS:
            pytest.skip(f"needs {self.spec.cluster.gpus} GPUs")
        if apart:
            placed = placement.fill_pods(EngineWorker, "rollout", apart, rollout.tensor_parallel)
        else:
            placed = placement.colocate(EngineWorker, self.placed, rollout.tensor_parallel)
        replicas = [engine.actor for engine in placed]
        try:
            config = worker_configs.engine_config(self.spec, self.model, self.spec.model.dtype, self.plan)
            gather(engine.actor.start.remote(config, engine.gpus, engine.threads) for engine in placed)
            rollouts = EngineRouter(list(replicas), replaceable=bool(apart))
            weights = WeightSynchronizer(self.spec, self.train_group.workers, folder, offloads=config.sleeps)
            weights.offload_engines(replicas)
            yield rollouts, weights
        finally:
            for replica in replicas:
                ray.kill(replica)
            if apart:
                release(placed)
