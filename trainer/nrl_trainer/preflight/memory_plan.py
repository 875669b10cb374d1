"""How a run divides each of the trainer's GPUs, by the preflight's estimates and the size that the GPUs really have."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.backends.protocol import MemoryPlan
from nrl_trainer.preflight import gpu_footprint
from nrl_trainer.preflight.model_shape import ModelShape

_MARGIN = 1.15  # On the trainer's estimate. An error in it must cost some speed, and not the run.


@dataclass(frozen=True)
class DevicePlan:
    """The choices for the trainer, and for an engine that is colocated with it."""

    trainer: MemoryPlan
    offloads: bool  # The trainer and the engine alternate, since they do not fit together.
    engine_share: float | None = None  # The engine's fraction of the GPU, where they do fit together.


def is_colocated(spec: TrainingSpec) -> bool:
    """Whether engines generate on the trainer's devices while it waits."""
    return spec.has_train_workers and spec.has_engines and not spec.cluster.rollout and not spec.rollout.max_staleness


def minimal(spec: TrainingSpec) -> DevicePlan:
    """Returns the plan that needs the least memory."""
    # On a CPU, a lone rank's weights are then widened only once for an update.
    lone_cpu = not spec.cluster.trainer.gpus and spec.cluster.trainer.ranks == 1 and not spec.model.lora
    return DevicePlan(MemoryPlan(keeps_gathered=lone_cpu), offloads=is_colocated(spec))


def for_gpus(spec: TrainingSpec, shape: ModelShape, gpu_bytes: int) -> DevicePlan:
    """Returns the plan for GPUs of this size.

    It spends spare memory first on keeping both the trainer and the engine there, and then on skipping collectives.
    """
    if spec.training.offload or shape.has_vision_tower:  # The estimate knows nothing of a tower's activations.
        return minimal(spec)

    def trainer_bytes(plan: MemoryPlan) -> float:
        return _MARGIN * gpu_footprint.trainer_need(spec, shape, plan).likely

    plan = MemoryPlan()
    offloads = False
    available: float = gpu_bytes
    if is_colocated(spec):
        engine_bytes = gpu_footprint.resident_engine_bytes(spec, shape, gpu_bytes)
        offloads = trainer_bytes(plan) + engine_bytes > gpu_bytes
        available -= gpu_footprint.OVERHEAD if offloads else engine_bytes
    for change in _improvements(spec, offloads=offloads):
        candidate = replace(plan, **change)  # type: ignore[arg-type]
        # Replicas would multiply the host memory of a reference that waits there.
        copies_reference = candidate.replicas > 1 and spec.algorithm.has_reference and not candidate.reference_on_device
        if trainer_bytes(candidate) <= available and not copies_reference:
            plan = candidate
    if offloads or not is_colocated(spec):
        return DevicePlan(plan, offloads)
    engine_share = (gpu_bytes - trainer_bytes(plan) - gpu_footprint.OVERHEAD) / gpu_bytes
    return DevicePlan(plan, offloads=False, engine_share=round(engine_share, 3))


def _improvements(spec: TrainingSpec, *, offloads: bool) -> Iterator[dict[str, int]]:
    """Yields the changes to a `MemoryPlan` that save time, those that save the most for a byte first."""
    # What stays on the GPU between steps would be in an engine's way, or would have to be offloaded too.
    if spec.algorithm.has_reference and not offloads:
        yield {"reference_on_device": True}
    if spec.training.backend != "fsdp":
        return
    pods = spec.cluster.trainer
    if pods.gpus > 1 and not offloads:
        yield from ({"replicas": count} for count in range(2, pods.replicas + 1) if pods.replicas % count == 0)
    yield {"keeps_gathered": True}
    yield {"keeps_gradient": True}
