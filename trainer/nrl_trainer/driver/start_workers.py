"""Starts the train workers and the engines, which load the model at the same time where their memory allows it."""

import logging
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import ray

from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_api.schema.quantity import in_bytes
from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.actors import placement
from nrl_trainer.actors.calls import Handle, Ref, gather, once_ready, remote
from nrl_trainer.actors.download_relay import Download
from nrl_trainer.actors.engine_worker import EngineWorker
from nrl_trainer.actors.heartbeat import Address, HeartbeatServer
from nrl_trainer.actors.placement import PlacedActor
from nrl_trainer.actors.train_group import TrainGroup
from nrl_trainer.actors.train_worker import TrainWorker
from nrl_trainer.actors.weight_sync import WeightSynchronizer
from nrl_trainer.actors.worker import Worker
from nrl_trainer.data.chat.completion_text import CompletionDecoder
from nrl_trainer.devices import Precision
from nrl_trainer.driver import worker_configs
from nrl_trainer.driver.root_cause import RootCauseFinder
from nrl_trainer.engines import lora_support, route_support
from nrl_trainer.engines.protocol import EngineConfig
from nrl_trainer.models.pretrained import Pretrained
from nrl_trainer.node_checks import infiniband
from nrl_trainer.preflight import memory_plan
from nrl_trainer.preflight.memory_plan import DevicePlan
from nrl_trainer.rollout.engine_pool import EnginePool
from nrl_trainer.rollout.router import EngineRouter

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RolloutEngines:
    """A run's engines, once they have loaded the pretrained model."""

    router: EngineRouter
    on_gpus: bool
    weight_sync: WeightSynchronizer | None = None  # None if they keep the pretrained weights.
    pool: EnginePool | None = None  # None if they are in the trainer's pods.


@dataclass(frozen=True)
class _Starter:
    """Makes the first calls to a new worker."""

    job_config: TrainingJobConfig
    model: Pretrained
    relay: Address | None

    def prepare(self, worker: Handle[Worker], title: str, critic: Pretrained | None = None) -> Ref[None]:
        downloads = []
        if self.relay:
            models = [self.model, critic] if critic else [self.model]
            downloads = [Download(model.source, model.commit, self.relay) for model in models]
        nccl_crosses_pods = not self.job_config.local and infiniband.nccl_crosses_pods(self.job_config.spec)
        return remote(worker, Worker.prepare, title, self.job_config.pod_folder, downloads, nccl_crosses_pods)

    def start_engine(self, config: EngineConfig, engine: PlacedActor[EngineWorker]) -> Ref[None]:
        prepared = once_ready(self.prepare(engine.actor, "An engine"))
        return remote(
            engine.actor, EngineWorker.start, config, engine.gpus, engine.threads, self._pickled_decoder, prepared
        )

    @cached_property
    def _pickled_decoder(self) -> bytes | None:
        """The decoder, pickled once for all engines. They get none if its tokenizer may be the model's own code."""
        if self.model.load_options.trusts_remote_code:
            return None
        prefix = self.job_config.spec.data.reply_prefix
        return pickle.dumps(CompletionDecoder(self.model.tokenizer, self.model.stop_tokens, prefix))


def start_workers(
    job_config: TrainingJobConfig,
    spec: TrainingSpec,
    model: Pretrained,
    critic: Pretrained | None,
    root_cause_finder: RootCauseFinder,
    relay: Address | None,
) -> tuple[TrainGroup | None, RolloutEngines | None]:
    """Returns those that the run has. Colocated engines are left offloaded.

    `spec` is the job's, with the run's memory adjustments. With a `relay` to report to, each pod downloads the weights
    for itself.
    """
    starter = _Starter(job_config, model, relay)
    if not spec.has_train_workers:
        return None, _start_engines_only(spec, starter)

    tensor_parallel = spec.rollout.tensor_parallel
    rollout_pods = spec.cluster.rollout
    placed_workers = placement.fill_pods(TrainWorker, "trainer", spec.cluster.trainer, gpus_each=1)
    root_cause_finder.train_workers = placed_workers
    workers = [placed.actor for placed in placed_workers]
    colocated_engines = []
    if spec.has_engines and not rollout_pods:
        colocated_engines = placement.colocate(EngineWorker, placed_workers, gpus_each=tensor_parallel)
    preparing = [starter.prepare(worker, f"Rank {rank}", critic) for rank, worker in enumerate(workers)]
    if spec.training.parallelism.tensor > 1:
        preparing += [remote(worker, TrainWorker.launch_kernels_in_order) for worker in workers]
    precision = _precision(spec, workers)
    # The plan would spend on speed what a smaller micro-batch or recomputation has freed, so it is not told of those.
    planned_training = job_config.spec.training.model_copy(update={"offload": spec.training.offload})
    plan = _device_plan(spec.model_copy(update={"training": planned_training}), model, critic, precision, workers)
    backend_config = worker_configs.backend_config(spec, model, precision, critic, plan)
    engine_config = worker_configs.engine_config(spec, model, precision, plan)

    start_engine = partial(starter.start_engine, engine_config)
    pool = None
    if rollout_pods:
        pool = EnginePool(rollout_pods, tensor_parallel, start_engine, root_cause_finder.node_agents)
        pool.reconcile()
    engines_starting = [start_engine(engine) for engine in colocated_engines]
    if engine_config.sleeps:
        engines_starting += [remote(engine.actor, EngineWorker.sleep) for engine in colocated_engines]
    if colocated_engines and engine_config.gpu:
        gather(engines_starting)  # vLLM sizes its cache by the memory that it finds free.

    gather(preparing)
    joining = join_process_group(placed_workers)
    heartbeat = HeartbeatServer(ray.util.get_node_ip_address())
    bucket_bytes = in_bytes(spec.rollout.weight_sync.bucket_size)
    loading = [remote(worker, TrainWorker.start, backend_config, bucket_bytes, heartbeat.address) for worker in workers]
    gather([*loading, *joining, *engines_starting])  # Together, so that the first failure of any is raised.
    train_group = TrainGroup.of(backend_config, workers, gather(loading), heartbeat)
    if not spec.has_engines:
        log.info("%s computes in %s", spec.training.backend, precision)
        return train_group, None

    if pool:
        pool.wait_until_ready()
    router = pool.router if pool else EngineRouter([engine.actor for engine in colocated_engines])
    sync_folder = RunDirectory(job_config.run_directory).sync
    weight_sync = WeightSynchronizer(spec, workers, sync_folder, offloads=plan.offloads)
    _log_layout(spec, model, precision, weight_sync, len(router.engines))
    return train_group, RolloutEngines(router, engine_config.gpu, weight_sync, pool)


def join_process_group(workers: list[PlacedActor[TrainWorker]]) -> list[Ref[None]]:
    """Has the workers join torch's default process group, ranked by their order."""
    store_address = once_ready(remote(workers[0].actor, TrainWorker.open_store))
    return [
        remote(worker.actor, TrainWorker.join, store_address, rank, len(workers), bool(worker.gpus), worker.threads)
        for rank, worker in enumerate(workers)
    ]


def _start_engines_only(spec: TrainingSpec, starter: _Starter) -> RolloutEngines:
    """Fills the trainer's pods with engines, for a run that only samples from the pretrained model."""
    placed_engines = placement.fill_pods(EngineWorker, "trainer", spec.cluster.trainer, spec.rollout.tensor_parallel)
    engines = [placed.actor for placed in placed_engines]
    config = worker_configs.engine_config(spec, starter.model, _precision(spec, engines))
    gather(starter.start_engine(config, placed) for placed in placed_engines)
    log.info("%s generates in %s", spec.rollout.engine, config.precision)
    return RolloutEngines(EngineRouter(engines), config.gpu)


def _precision(spec: TrainingSpec, workers: Sequence[Handle[Worker]]) -> Precision:
    """Returns `model.dtype`, or for `auto` the best that all workers' devices have."""
    if spec.model.dtype != "auto":
        return spec.model.dtype
    on_gpus = bool(spec.cluster.trainer.gpus)
    precisions = gather(remote(worker, Worker.best_precision, on_gpus) for worker in workers)
    return "float32" if "float32" in precisions else "bfloat16"


def _device_plan(
    spec: TrainingSpec,
    model: Pretrained,
    critic: Pretrained | None,
    precision: Precision,
    workers: Sequence[Handle[Worker]],
) -> DevicePlan:
    """Returns how the run divides each of the trainer's GPUs, going by the smallest of them."""
    if not spec.cluster.trainer.gpus:
        return memory_plan.minimal(spec)
    critic_shape = worker_configs.model_shape(critic) if critic else None
    shape = replace(worker_configs.model_shape(model), critic=critic_shape)
    spec_with_precision = spec.model_copy(update={"model": spec.model.model_copy(update={"dtype": precision})})
    gpu_bytes = min(gather(remote(worker, Worker.gpu_bytes) for worker in workers))
    plan = memory_plan.for_gpus(spec_with_precision, shape, gpu_bytes)
    if plan.offloads:
        log.info("The trainer is offloaded to host memory while the engines generate")
    elif plan.engine_share:
        log.info(
            "The trainer stays on the GPUs, and leaves %.0f%% of each free for the engines", 100 * plan.engine_share
        )
    return plan


def _log_layout(
    spec: TrainingSpec, model: Pretrained, precision: Precision, weight_sync: WeightSynchronizer, num_engines: int
) -> None:
    if num_engines > spec.training.batch_size and spec.data.train:
        log.warning("A step's %d prompts leave some of the %d engines idle", spec.training.batch_size, num_engines)
    log.info(
        "%s computes in %s and %s generates; weights go by %s, in buckets of up to %.1f MiB",
        spec.training.backend,
        precision,
        spec.rollout.engine,
        weight_sync.method,
        max(bucket.size for bucket in weight_sync.buckets) / 2**20,
    )
    if worker_configs.has_experts(model):
        obstacle = route_support.why_not_replayed(spec, worker_configs.model_type(model))
        log.info("Router replay is %s", f"off, since {obstacle}" if obstacle else "on")
    if spec.model.lora:
        reason = lora_support.why_merged(spec, worker_configs.model_type(model), precision)
        log.info("The engines get %s", f"the merged weights, since {reason}" if reason else "only the adapter")
