"""Holds a run's footprint against its GPUs. Refuses what cannot fit, and warns of what probably will not."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

from pydantic import ValidationError

from nrl_api.errors import UserError
from nrl_api.spec.root import TrainingSpec
from nrl_trainer.preflight import gpu_footprint, parallelism
from nrl_trainer.preflight.gpu_footprint import GpuNeed, ModelShape
from nrl_trainer.preflight.gpus import Gpu, in_gib

log = logging.getLogger(__name__)
Change = dict[str, object]  # By the path of a field.
_FACTORS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_GPUS_IN_A_NODE = 8
_WAYS_NAMED = 2


@dataclass(frozen=True)
class _Use:
    role: str
    what: str
    need: Callable[[TrainingSpec, ModelShape], GpuNeed]
    ways_out: Callable[[TrainingSpec], Iterator[list[Change]]]  # Each is a series of ever larger changes.


def require_fit(spec: TrainingSpec, config: Any, shape: ModelShape, gpus: Mapping[str, Gpu | None]) -> None:
    """`gpus` has each role's, if that is known."""
    problems = []
    for use in _uses(spec):
        need = use.need(spec, shape)
        gpu = gpus[use.role]
        estimate = f"{use.what} needs at least {in_gib(need.least)} of each GPU, and probably {in_gib(need.likely)}"
        if not gpu:
            log.info("By estimate, %s; the size of the %s pods' GPUs is not known", estimate, use.role)
            continue
        room = need.share * gpu.bytes
        limit = f"{gpu.name} has {in_gib(gpu.bytes)}"
        if need.share < 1:
            limit += f", of which it may use {in_gib(room)}"
        if need.likely <= room:
            log.info("By estimate, %s; %s", estimate, limit)
            continue
        line = f"spec.cluster.{use.role}: {estimate}, but {limit}; {_advice(use, spec, config, shape, gpu)}"
        if need.least > room:
            problems.append(line)
        else:
            log.warning("The GPUs' memory may run out. %s", line)
    if problems:
        raise UserError(*problems)


def _uses(spec: TrainingSpec) -> Iterator[_Use]:
    trainer = spec.cluster.trainer
    apart = spec.cluster.rollout
    if trainer.gpus and spec.learns:
        yield _Use("trainer", "the trainer", gpu_footprint.trainer_need, _for_the_trainer)
    if (apart or trainer).gpus and spec.has_engines:
        yield _Use("rollout" if apart else "trainer", "an engine", gpu_footprint.engine_need, _for_an_engine)
    if trainer.gpus and not apart and spec.has_engines and spec.has_train_workers:
        yield _Use("trainer", "the weight sync", gpu_footprint.sync_need, _for_the_sync)


def _advice(use: _Use, spec: TrainingSpec, config: Any, shape: ModelShape, gpu: Gpu) -> str:
    """Only changes that are valid, and that fit by the same arithmetic."""
    found = []
    for series in use.ways_out(spec):
        for change in series:
            other = _changed(spec, change)
            need = use.need(other, shape) if other and not parallelism.model_problems(other, config) else None
            if need and need.likely <= need.share * gpu.bytes:
                settings = " ".join(f"{path}={str(value).lower()}" for path, value in change.items())
                found.append(f"{settings} ({in_gib(need.likely)})")
                break
        if len(found) == _WAYS_NAMED:
            break
    return f"set {', or '.join(found)}" if found else "use larger GPUs or a smaller model"


def _for_the_trainer(spec: TrainingSpec) -> Iterator[list[Change]]:
    training = spec.training
    yield [{"training.recomputeActivations": True}]
    yield [{"training.maxTokensPerDevice": training.max_tokens_per_device // factor} for factor in (2, 4, 8)]
    yield [{"model.dtype": "bfloat16"}]
    kinds = ("tensor", "pipeline", "expert") if training.backend == "megatron" else ()
    splits: list[list[Change]] = [
        [{f"training.parallelism.{kind}": getattr(training.parallelism, kind) * factor} for factor in _FACTORS]
        for kind in kinds
    ]
    yield from splits
    yield _more_gpus(spec)
    if not training.recompute_activations:
        yield [more | {"training.recomputeActivations": True} for more in _more_gpus(spec)]
    for series in splits:
        yield [more | split for more in _more_gpus(spec) for split in series]


def _for_an_engine(spec: TrainingSpec) -> Iterator[list[Change]]:
    role = "rollout" if spec.cluster.rollout else "trainer"
    wider: list[Change] = []
    for size in (size for size in (2, 4, 8, 16) if size > spec.rollout.tensor_parallel):
        more = {f"cluster.{role}.gpus": size} if spec.cluster.workers[role].gpus < size <= _GPUS_IN_A_NODE else {}
        wider.append({**more, "rollout.tensorParallel": size})
    yield wider
    yield [{"model.dtype": "bfloat16"}]
    yield [{"rollout.engineArgs.gpu_memory_utilization": 0.9 if spec.cluster.rollout else 0.85}]


def _for_the_sync(spec: TrainingSpec) -> Iterator[list[Change]]:
    yield from _for_an_engine(spec)
    yield _more_gpus(spec)


def _more_gpus(spec: TrainingSpec) -> list[Change]:
    """Fuller pods first, and then more of them."""
    pods = spec.cluster.trainer
    fuller: list[Change] = [{"cluster.trainer.gpus": size} for size in (2, 4, _GPUS_IN_A_NODE) if size > pods.gpus]
    full = fuller[-1] if fuller else {}
    return [*fuller, *(full | {"cluster.trainer.replicas": pods.replicas * factor} for factor in _FACTORS)]


def _changed(spec: TrainingSpec, change: Change) -> TrainingSpec | None:
    document = spec.document()
    for path, value in change.items():
        *parents, field = path.split(".")
        reduce(lambda part, name: part.setdefault(name, {}), parents, document)[field] = value
    try:
        return TrainingSpec.model_validate(document)
    except ValidationError:
        return None
