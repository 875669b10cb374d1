"""Chooses settings that need less GPU memory after a GPU has run out of it, and keeps them for later attempts.

None of them changes the gradient. They reach only the workers' configs, so the run's spec stays as the user wrote it.
"""

import hashlib
import json
import logging
from collections.abc import Sequence
from typing import Literal

from nrl_api.causes import Cause
from nrl_api.protocol.channel import Channel
from nrl_api.protocol.events import AdjustmentsUpdate, AttemptEnded
from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.status import MemoryAdjustment
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.preflight import memory_plan
from nrl_trainer.preflight.gpu_footprint import engine_gpu_share
from nrl_trainer.rollout.engine_pool import EnginesLost

log = logging.getLogger(__name__)
Consumer = Literal["trainer", "engine", "engine cache"]  # The last found too little room for its KV cache.
Change = tuple[str, bool | int | float]  # A field under `spec`, and its new value.

MICRO_BATCH = "training.maxTokensPerDevice"
RECOMPUTATION = "training.recomputeActivations"
OFFLOAD = "training.offload"
ENGINE_SHARE = "rollout.engineArgs.gpu_memory_utilization"
# Each try costs a restart, and a smaller micro-batch is no help where the weights are what does not fit.
_MAX_HALVINGS = 3
_MAX_SHARE_CUTS = 2
_SHARE_CUT = 0.1
_MIN_SHARE = 0.3
_CACHE_TOO_SMALL = ("No available memory for the cache blocks", "larger than the available KV cache")


class MemoryAdjustments:
    """The changes that a run has made to its own settings. They lapse if the user edits those, or the hardware."""

    def __init__(self, spec: TrainingSpec, directory: RunDirectory, channel: Channel, attempt: int) -> None:
        """Reads and reports those of earlier attempts."""
        self._spec = spec
        self._directory = directory
        self._channel = channel
        self._attempt = attempt
        self._key = _settings_key(spec)
        record = directory.record()
        self._adjustments = (record.memory_adjustments or {}).get(self._key, []) if record else []
        channel.send(AdjustmentsUpdate(adjustments=self._adjustments))
        for field, value in {adjustment.field: adjustment.value for adjustment in self._adjustments}.items():
            log.info("Using %s: %s, since a GPU ran out of memory before", field, value)

    @property
    def adjusted_spec(self) -> TrainingSpec:
        return adjusted(self._spec, self._adjustments)

    def after_failure(self, result: AttemptEnded, error: Exception, micro_batch_tokens: int | None) -> AttemptEnded:
        """Records the next change if the attempt ran out of GPU memory, and returns the result that says so."""
        consumer = consumer_of(error) if result.cause is Cause.GPU_MEMORY else None
        change = next_change(self._spec, self._adjustments, consumer, micro_batch_tokens) if consumer else None
        if not change:
            return result
        field, value = change
        adjustments = [
            *self._adjustments,
            MemoryAdjustment(field=field, value=json.dumps(value), attempt=self._attempt),
        ]
        try:
            self._store(adjustments)
        except OSError as storage_error:  # A free retry would then fail in the same way for ever.
            log.warning("Cannot record a change of %s: %s", field, storage_error)
            return result
        self._adjustments = adjustments
        self._channel.send(AdjustmentsUpdate(adjustments=adjustments))
        owner = "The trainer" if consumer == "trainer" else "An engine"
        message = f"{owner} ran out of GPU memory, so the run goes on with {field}: {json.dumps(value)}"
        return result.model_copy(update={"message": message, "signature": None, "is_adjusted": True})

    def _store(self, adjustments: list[MemoryAdjustment]) -> None:
        record = self._directory.record()
        assert record, "the attempt has claimed the directory"
        by_key = (record.memory_adjustments or {}) | {self._key: adjustments}
        self._directory.write_record(record.model_copy(update={"memory_adjustments": by_key}))


def consumer_of(error: Exception) -> Consumer | None:
    """Returns what ran out of memory, by the actor that Ray's error names. None for a reward or an auxiliary model."""
    text = str(error)
    if "ray::TrainWorker." in text:
        return "trainer"
    if "ray::EngineWorker." in text or isinstance(error, EnginesLost):
        return "engine cache" if any(words in text for words in _CACHE_TOO_SMALL) else "engine"
    return None


def next_change(
    spec: TrainingSpec, earlier: Sequence[MemoryAdjustment], consumer: Consumer, micro_batch_tokens: int | None
) -> Change | None:
    """Returns the cheapest change that is left to try.

    `micro_batch_tokens` is the size of the largest micro-batch in the trainer's last pass. It is 0 if that cannot be
    divided, and None if there was no pass.
    """
    current = adjusted(spec, earlier)
    training = current.training
    changed_fields = [adjustment.field for adjustment in earlier]
    if consumer == "trainer":
        if micro_batch_tokens and changed_fields.count(MICRO_BATCH) < _MAX_HALVINGS:
            return MICRO_BATCH, max(1, min(training.max_tokens_per_device, micro_batch_tokens) // 2)
        if micro_batch_tokens is not None and spec.learns and not training.recompute_activations:
            return RECOMPUTATION, True
        return None if training.offload else (OFFLOAD, True)

    if memory_plan.is_colocated(spec) and not training.offload:
        return OFFLOAD, True
    has_fixed_cache = "kv_cache_memory_bytes" in (spec.rollout.engine_args or {})
    if consumer == "engine cache" or spec.rollout.engine != "vllm" or has_fixed_cache:
        return None
    share = round(engine_gpu_share(current) - _SHARE_CUT, 2)
    if changed_fields.count(ENGINE_SHARE) < _MAX_SHARE_CUTS and share >= _MIN_SHARE:
        return ENGINE_SHARE, share
    return None


def adjusted(spec: TrainingSpec, adjustments: Sequence[MemoryAdjustment]) -> TrainingSpec:
    """Returns the spec with the adjustments applied in order."""
    values = {adjustment.field: json.loads(adjustment.value) for adjustment in adjustments}
    attributes = {MICRO_BATCH: "max_tokens_per_device", RECOMPUTATION: "recompute_activations", OFFLOAD: "offload"}
    training_changes = {attribute: values[field] for field, attribute in attributes.items() if field in values}
    rollout = spec.rollout
    if ENGINE_SHARE in values:
        engine_args = (rollout.engine_args or {}) | {"gpu_memory_utilization": values[ENGINE_SHARE]}
        rollout = rollout.model_copy(update={"engine_args": engine_args})
    return spec.model_copy(update={"training": spec.training.model_copy(update=training_changes), "rollout": rollout})


def _settings_key(spec: TrainingSpec) -> str:
    """Returns a digest of the hardware, and of the settings that a user would change to save GPU memory."""
    training = spec.training
    trainer = spec.cluster.trainer
    engine_pods = spec.cluster.rollout
    settings = [
        [training.max_tokens_per_device, training.recompute_activations, training.offload, training.backend],
        training.parallelism.without_defaults(),
        [spec.rollout.engine, spec.rollout.tensor_parallel, spec.rollout.engine_args],
        [trainer.replicas, trainer.gpus, trainer.gpu_type, trainer.node_selector],
        [engine_pods.gpus, engine_pods.gpu_type, engine_pods.node_selector] if engine_pods else None,
    ]
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]
