"""Starts the ranks and the engines."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from transformers import AutoConfig

from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_api.schema.quantity import in_bytes
from nrl_api.spec.root import TrainingSpec
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.actors import placement
from nrl_trainer.actors.calls import gather
from nrl_trainer.actors.download_relay import Download
from nrl_trainer.actors.heartbeat import Address, HeartbeatServer
from nrl_trainer.actors.placement import PlacedActor
from nrl_trainer.actors.train_group import TrainGroup
from nrl_trainer.actors.weight_sync import WeightSynchronizer
from nrl_trainer.actors.workers import EngineWorker, TrainWorker
from nrl_trainer.backends.protocol import BackendConfig
from nrl_trainer.devices import Precision
from nrl_trainer.driver.root_cause import RootCauseFinder
from nrl_trainer.engines import lora_support
from nrl_trainer.engines.protocol import EngineConfig
from nrl_trainer.models import vision
from nrl_trainer.models.pretrained import Pretrained, build_meta_model
from nrl_trainer.node_checks import infiniband
from nrl_trainer.preflight import memory_plan
from nrl_trainer.preflight.gpu_footprint import ModelShape
from nrl_trainer.preflight.memory_plan import DevicePlan
from nrl_trainer.rollout.engine_pool import EnginePool
from nrl_trainer.rollout.generators import Generators
from nrl_trainer.rollout.router import EngineRouter

log = logging.getLogger(__name__)


def start(
    assignment: TrainingJobConfig,
    model: Pretrained,
    critic: Pretrained | None,
    inquest: RootCauseFinder,
    say: Callable[[str], None],
    relay: Address | None,
) -> tuple[TrainGroup | None, Generators | None]:
    """Leaves shared devices with the trainer. With a `relay` to report to, each pod downloads its own weights."""
    spec = assignment.spec
    width = assignment.spec.rollout.tensor_parallel
    apart = assignment.spec.cluster.rollout
    crosses_pods = not assignment.local and infiniband.nccl_crosses_pods(spec)

    def prepare(actor: Any, title: str, *needed: Pretrained | None) -> Any:
        downloads = [Download(wanted.source, wanted.commit, relay) for wanted in needed if wanted and relay]
        return actor.prepare.remote(title, Path(assignment.door), downloads, crosses_pods)

    def load(each: PlacedActor) -> Any:
        return each.actor.start.remote(engine, each.gpus, each.threads, prepare(each.actor, "An engine", model))

    if not spec.has_train_workers:
        alone = placement.place(EngineWorker, "trainer", spec.cluster.trainer, gpus_each=width)
        engine = engine_config(spec, model, _precision(spec, [each.actor for each in alone]))
        gather(map(load, alone))
        log.info("%s generates in %s", spec.rollout.engine, engine.precision)
        return None, Generators(EngineRouter([each.actor for each in alone]), None, None, say, engine.gpu)

    inquest.ranks = placed = placement.place(TrainWorker, "trainer", spec.cluster.trainer, gpus_each=1)
    ranks = [each.actor for each in placed]
    beside = placement.beside(EngineWorker, placed, gpus_each=width) if spec.has_engines and not apart else []
    preparing = [prepare(rank, f"Rank {number}", model, critic) for number, rank in enumerate(ranks)]
    if spec.training.parallelism.tensor > 1:
        preparing += [rank.launch_kernels_in_order.remote() for rank in ranks]
    precision = _precision(spec, ranks)
    plan = _plan(spec, model, critic, precision, ranks)
    backend = backend_config(spec, model, precision, critic, plan)
    engine = engine_config(spec, model, precision, plan)
    fleet = EnginePool(apart, width, EngineWorker, load, inquest.crew) if apart else None
    if fleet:
        fleet.tend()
    starting = [*map(load, beside), *(each.actor.engine.remote("sleep") for each in beside if engine.colocated)]
    if beside and engine.gpu:
        gather(starting)  # vLLM sizes its cache by the memory that it finds free.
    gather(preparing)
    joining = join(placed)
    heartbeat = HeartbeatServer(ray.util.get_node_ip_address())
    bucket_bytes = in_bytes(spec.rollout.weight_sync.bucket_size)
    loading = [rank.start.remote(backend, bucket_bytes, heartbeat.address) for rank in ranks]
    policy = TrainGroup(backend, ranks, gather([*loading, *joining, *starting])[: len(ranks)], heartbeat)
    if not spec.has_engines:
        log.info("%s computes in %s", spec.training.backend, precision)
        return policy, None
    if fleet:
        fleet.muster()

    rollouts = fleet.rollouts if fleet else EngineRouter([each.actor for each in beside])
    if (count := len(rollouts.replicas)) > spec.training.batch_size and spec.data.train:
        log.warning("A step's %d prompts leave some of the %d engines idle", spec.training.batch_size, count)
    weights = WeightSynchronizer(spec, ranks, RunDirectory(assignment.run_directory).sync, in_turns=plan.offloads)
    log.info(
        "%s computes in %s and %s generates; weights go by %s, in buckets of up to %.1f MiB",
        *(spec.training.backend, precision, spec.rollout.engine, weights.method),
        max(bucket.size for bucket in weights.buckets) / 2**20,
    )
    if spec.model.lora:
        reason = lora_support.why_merged(spec, _model_type(model), precision)
        log.info("The engines get %s", f"the merged weights, since {reason}" if reason else "only the adapter")
    return policy, Generators(rollouts, weights, fleet, say, engine.gpu)


def join(ranks: list[PlacedActor]) -> list[Any]:
    store = ranks[0].actor.open_store.remote()
    return [
        each.actor.join.remote(store, rank, len(ranks), bool(each.gpus), each.threads)
        for rank, each in enumerate(ranks)
    ]


def backend_config(
    spec: TrainingSpec,
    model: Pretrained,
    precision: Precision,
    critic: Pretrained | None = None,
    plan: DevicePlan | None = None,
) -> BackendConfig:
    return BackendConfig(
        model_path=model.path,
        precision=precision,
        gpu=bool(spec.cluster.trainer.gpus),
        training=spec.training,
        lora=spec.model.lora,
        sends_adapter=_engines_take_adapter(spec, model, precision),
        has_reference=spec.algorithm.has_reference and (spec.learns or not spec.algorithm.is_online),
        critic_path=critic.path if critic else None,
        shares_prompts=_shares_prompts(spec)
        and not any(vision.processor_of(each.path) for each in (model, critic) if each),
        plan=(plan or memory_plan.minimal(spec)).trainer,
    )


def _shares_prompts(spec: TrainingSpec) -> bool:
    """Megatron's context parallelism needs Transformer Engine's attention, which cannot."""
    training = spec.training
    algorithm = spec.algorithm
    alone = algorithm.name != "dpo" and algorithm.samples_per_row == 1
    return training.share_prompts and not (
        training.backend == "megatron" and (alone or training.parallelism.context > 1)
    )


def engine_config(
    spec: TrainingSpec, model: Pretrained, precision: Precision, plan: DevicePlan | None = None
) -> EngineConfig:
    apart = spec.cluster.rollout
    plan = plan or memory_plan.minimal(spec)
    return EngineConfig(
        model_path=model.path,
        precision=precision,
        gpu=bool((apart or spec.cluster.trainer).gpus),
        colocated=plan.offloads,
        rollout=spec.rollout,
        max_length=model.max_length,
        stop_tokens=model.stop_tokens,
        requests_per_step=spec.training.batch_size * spec.algorithm.group_size,
        # Only where engines come and go, and the numbers can be exact at all.
        group_by_group=bool(apart and not apart.gpus and not spec.rollout.max_staleness),
        gpu_share=plan.engine_share,
        lora=spec.model.lora if _engines_take_adapter(spec, model, precision) else None,
    )


def _plan(
    spec: TrainingSpec, model: Pretrained, critic: Pretrained | None, precision: Precision, ranks: list[Any]
) -> DevicePlan:
    """For the smallest of the trainer's GPUs."""
    if not spec.cluster.trainer.gpus:
        return memory_plan.minimal(spec)
    shape = replace(_shape(model), critic=_shape(critic) if critic else None)
    settled = spec.model_copy(update={"model": spec.model.model_copy(update={"dtype": precision})})
    plan = memory_plan.for_gpus(settled, shape, min(gather(rank.gpu_bytes.remote() for rank in ranks)))
    if plan.offloads:
        log.info("The trainer is offloaded to host memory while the engines generate")
    elif plan.engine_share:
        log.info(
            "The trainer stays on the GPUs, and leaves %.0f%% of each free for the engines",
            100 * plan.engine_share,
        )
    return plan


def _engines_take_adapter(spec: TrainingSpec, model: Pretrained, precision: Precision) -> bool:
    """Only a run with LoRA reads the model's config for it."""
    return bool(spec.model.lora) and lora_support.takes_adapter(spec, _model_type(model), precision)


def _model_type(model: Pretrained) -> str:
    return str(AutoConfig.from_pretrained(model.path).model_type)


def _shape(model: Pretrained) -> ModelShape:
    return ModelShape.of(build_meta_model(AutoConfig.from_pretrained(model.path)), model.max_length)


def _precision(spec: TrainingSpec, actors: list[Any]) -> Precision:
    if spec.model.dtype != "auto":
        return spec.model.dtype
    best = gather(actor.best_precision.remote(bool(spec.cluster.trainer.gpus)) for actor in actors)
    return "float32" if "float32" in best else "bfloat16"
