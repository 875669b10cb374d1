"""Compares the estimate of GPU memory with the run's GPUs, and suggests settings with which it would fit."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from nrl_api.errors import UserError
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.preflight import gpu_footprint, parallelism
from nrl_trainer.preflight.gpu_footprint import GpuNeed
from nrl_trainer.preflight.gpus import Gpu, in_gib
from nrl_trainer.preflight.model_shape import ModelShape

log = logging.getLogger(__name__)
SpecChange = dict[str, object]  # New values, by the paths of their fields.
_FACTORS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_GPUS_PER_NODE = 8
_MAX_SUGGESTIONS = 2


@dataclass(frozen=True)
class _Consumer:
    """Something that must fit on the GPUs of the pods of `role`."""

    role: str
    name: str
    need: Callable[[TrainingSpec, ModelShape], GpuNeed]
    remedies: Callable[[TrainingSpec], Iterator[list[SpecChange]]]  # Each is a series of ever larger changes.


def require_fit(spec: TrainingSpec, config: Any, shape: ModelShape, gpus: Mapping[str, Gpu | None]) -> None:
    """Refuses what cannot fit, and warns of what probably will not. `gpus` has each role's GPU, if it is known."""
    problems = []
    for consumer in _consumers(spec):
        need = consumer.need(spec, shape)
        gpu = gpus[consumer.role]
        estimate = (
            f"{consumer.name} needs at least {in_gib(need.least)} of each GPU, and probably {in_gib(need.likely)}"
        )
        if not gpu:
            log.info("By estimate, %s; the size of the %s pods' GPUs is not known", estimate, consumer.role)
            continue
        available = need.gpu_fraction * gpu.bytes
        limit = f"{gpu.name} has {in_gib(gpu.bytes)}"
        if need.gpu_fraction < 1:
            limit += f", of which it may use {in_gib(available)}"
        if need.likely <= available:
            log.info("By estimate, %s; %s", estimate, limit)
            continue
        problem = (
            f"spec.cluster.{consumer.role}: {estimate}, but {limit}; {_advice(consumer, spec, config, shape, gpu)}"
        )
        if need.least > available:
            problems.append(problem)
        else:
            log.warning("The GPUs' memory may run out. %s", problem)
    if problems:
        raise UserError(*problems)


def _consumers(spec: TrainingSpec) -> Iterator[_Consumer]:
    trainer = spec.cluster.trainer
    rollout_pods = spec.cluster.rollout
    if trainer.gpus and spec.learns:
        yield _Consumer("trainer", "the trainer", gpu_footprint.trainer_need, _trainer_remedies)
    if (rollout_pods or trainer).gpus and spec.has_engines:
        role = "rollout" if rollout_pods else "trainer"
        yield _Consumer(role, "an engine", gpu_footprint.engine_need, _engine_remedies)
    if trainer.gpus and not rollout_pods and spec.has_engines and spec.has_train_workers:
        yield _Consumer("trainer", "the weight sync", gpu_footprint.sync_need, _sync_remedies)


def _advice(consumer: _Consumer, spec: TrainingSpec, config: Any, shape: ModelShape, gpu: Gpu) -> str:
    """Suggests the smallest change of each series that is valid, and that fits by the same estimate."""
    suggestions = []
    for series in consumer.remedies(spec):
        for change in series:
            changed_spec = _apply_change(spec, change)
            if not changed_spec or parallelism.model_problems(changed_spec, config):
                continue
            need = consumer.need(changed_spec, shape)
            if need.likely <= need.gpu_fraction * gpu.bytes:
                settings = " ".join(f"{path}={str(value).lower()}" for path, value in change.items())
                suggestions.append(f"{settings} ({in_gib(need.likely)})")
                break
        if len(suggestions) == _MAX_SUGGESTIONS:
            break
    return f"set {', or '.join(suggestions)}" if suggestions else "use larger GPUs or a smaller model"


def _trainer_remedies(spec: TrainingSpec) -> Iterator[list[SpecChange]]:
    training = spec.training
    yield [{"training.recomputeActivations": True}]
    yield [{"training.maxTokensPerDevice": training.max_tokens_per_device // factor} for factor in (2, 4, 8)]
    yield [{"model.dtype": "bfloat16"}]
    kinds = ("tensor", "pipeline", "expert") if training.backend == "megatron" else ()
    parallelism_series: list[list[SpecChange]] = [
        [{f"training.parallelism.{kind}": getattr(training.parallelism, kind) * factor} for factor in _FACTORS]
        for kind in kinds
    ]
    yield from parallelism_series
    yield _more_gpus(spec)
    if not training.recompute_activations:
        yield [gpu_change | {"training.recomputeActivations": True} for gpu_change in _more_gpus(spec)]
    for series in parallelism_series:
        yield [gpu_change | split for gpu_change in _more_gpus(spec) for split in series]


def _engine_remedies(spec: TrainingSpec) -> Iterator[list[SpecChange]]:
    role = "rollout" if spec.cluster.rollout else "trainer"
    wider: list[SpecChange] = []
    for size in (2, 4, 8, 16):
        if size > spec.rollout.tensor_parallel:
            change: SpecChange = {}
            if spec.workers[role].gpus < size <= _GPUS_PER_NODE:
                change[f"cluster.{role}.gpus"] = size
            change["rollout.tensorParallel"] = size
            wider.append(change)
    yield wider
    yield [{"model.dtype": "bfloat16"}]
    yield [{"rollout.engineArgs.gpu_memory_utilization": 0.9 if spec.cluster.rollout else 0.85}]


def _sync_remedies(spec: TrainingSpec) -> Iterator[list[SpecChange]]:
    yield from _engine_remedies(spec)
    yield _more_gpus(spec)


def _more_gpus(spec: TrainingSpec) -> list[SpecChange]:
    """Returns ever larger clusters: first fuller pods, and then more of them."""
    pods = spec.cluster.trainer
    fuller_pods: list[SpecChange] = [
        {"cluster.trainer.gpus": size} for size in (2, 4, _GPUS_PER_NODE) if size > pods.gpus
    ]
    fullest_pod = fuller_pods[-1] if fuller_pods else {}
    more_pods = [fullest_pod | {"cluster.trainer.replicas": pods.replicas * factor} for factor in _FACTORS]
    return fuller_pods + more_pods


def _apply_change(spec: TrainingSpec, change: SpecChange) -> TrainingSpec | None:
    """Returns the changed spec, or None if that is not valid."""
    document = spec.document()
    for path, value in change.items():
        *parents, field = path.split(".")
        section = document
        for parent in parents:
            section = section.setdefault(parent, {})
        section[field] = value
    try:
        return TrainingSpec.model_validate(document)
    except ValidationError:
        return None
