"""The driver's handle on all train workers, which it uses as one model."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Protocol

from nrl_api.storage.checkpoints import StoredCheckpoint
from nrl_trainer.actors.calls import Handle, PlainData, Ref, Result, gather, gather_polling, in_object_store, remote
from nrl_trainer.actors.heartbeat import HeartbeatServer
from nrl_trainer.actors.train_worker import StartedRank, TrainWorker
from nrl_trainer.algorithms.objectives import Objective, TrainingSample
from nrl_trainer.algorithms.training_batch import ModelRole
from nrl_trainer.backends import packing
from nrl_trainer.backends.model_state import MicroBatches
from nrl_trainer.backends.protocol import (
    BackendConfig,
    CheckpointContents,
    CommitFn,
    Packing,
    PassAborted,
    RankMetrics,
    SaveResult,
)
from nrl_trainer.debugging import CLOCK
from nrl_trainer.samples import Sample

log = logging.getLogger(__name__)
_PACKING_DESCRIPTIONS = {
    Packing.SHARED_PROMPTS: "Samples are packed, and share their prompts",
    Packing.PACKED: "Samples are packed, without sharing their prompts",
    Packing.NONE: "Samples go one at a time through the model's own forward pass",
}
RankMicroBatches = list[list[TrainingSample]]  # Those of one data-parallel rank.


@dataclass(frozen=True)
class UpdateResult:
    """The metrics of one optimizer step, over all ranks."""

    loss: float
    means: dict[str, float]
    grad_norm: float

    @property
    def skipped(self) -> bool:
        """Whether the gradient was not finite, so that the workers left the weights and Adam's state as they were."""
        return not math.isfinite(self.grad_norm)

    @classmethod
    def from_ranks(cls, all_metrics: Sequence[RankMetrics]) -> "UpdateResult":
        totals: dict[str, float] = {}
        counts: dict[str, int] = {}
        for metrics in all_metrics:
            for name, (total, count) in metrics.totals.items():
                totals[name] = totals.get(name, 0.0) + total
                counts[name] = counts.get(name, 0) + count
        means = {name: total / counts[name] for name, total in totals.items()}
        return cls(sum(metrics.loss for metrics in all_metrics), means, all_metrics[0].grad_norm)


@dataclass(frozen=True)
class ModelPass:
    """A finished run of one model over some samples, on all workers."""

    role: ModelRole
    micro_batches_by_dp_rank: list[RankMicroBatches]
    updated: bool  # Whether it went backward too, and ended with an optimizer step.
    seconds: float

    @property
    def micro_batch_seconds(self) -> float:
        return self.seconds / max(1, len(self.micro_batches_by_dp_rank[0]))


@dataclass
class LastSplit:
    """The micro-batches of the newest pass, which say what to try next if that pass runs out of memory."""

    micro_batches: list[list[TrainingSample]] | None = None
    unit_size: int = 1


class PassObserver(Protocol):
    """Follows the workers' passes from the driver."""

    def on_wait(self) -> None:
        """Is called several times a second during a pass."""

    def on_micro_batch(self) -> None:
        """Is called when a worker has begun another micro-batch."""

    def on_pass_end(self, model_pass: ModelPass) -> None: ...

    def should_abort(self, seconds_left: float) -> bool:
        """Is asked before a pass and during it. `seconds_left` is a low estimate of what the pass still needs."""


@dataclass(frozen=True)
class TrainGroup:
    """All train workers. Its methods divide the work among them, and return once all have done their part."""

    config: BackendConfig
    workers: list[Handle[TrainWorker]]
    dp_ranks: list[int]  # For each worker, which part of a batch it works on.
    heartbeat: HeartbeatServer | None = None  # The one that the workers were started with.
    observer: PassObserver | None = None  # If it says so, a pass raises `PassAborted`.
    last_split: LastSplit = field(default_factory=LastSplit)  # The group's copies share it.

    @classmethod
    def of(
        cls,
        config: BackendConfig,
        workers: list[Handle[TrainWorker]],
        ranks: Sequence[StartedRank],
        heartbeat: HeartbeatServer | None = None,
    ) -> "TrainGroup":
        """Returns the group of started workers, with the packing that they have chosen in its config."""
        choice = ranks[0].packing_choice
        log.info("%s%s", _PACKING_DESCRIPTIONS[choice.packing], f", since {choice.reason}" if choice.reason else "")
        return cls(replace(config, packing=choice.packing), workers, [rank.dp_rank for rank in ranks], heartbeat)

    def compute_logprobs(
        self, samples: Sequence[Sample], role: ModelRole, *, unit_size: int = 1
    ) -> list[Sequence[float]]:
        """Returns, for each sample, the log-probs of the tokens in its loss mask, or the critic's values."""
        training_samples = [TrainingSample(sample) for sample in samples]
        by_dp_rank = self.split(training_samples, unit_size)
        outputs = self._run_pass(
            lambda worker, micro_batches: remote(worker, TrainWorker.compute_logprobs, micro_batches, role),
            by_dp_rank,
            role,
            updates=False,
        )
        by_sample_id: dict[int, Sequence[float]] = {}
        for dp_rank, output in zip(self.dp_ranks, outputs, strict=True):
            if output is not None:  # Only one worker of each data-parallel rank has the output.
                sample_ids = map(id, chain.from_iterable(by_dp_rank[dp_rank]))
                by_sample_id.update(zip(sample_ids, chain.from_iterable(output), strict=True))
        return [by_sample_id[id(sample)] for sample in training_samples]

    def train_step(
        self,
        samples: Sequence[TrainingSample],
        objective: Objective,
        lr: float | None,
        *,
        role: ModelRole = "policy",
        unit_size: int = 1,
    ) -> UpdateResult:
        """Runs forward and backward over all samples, and one optimizer step. Without `lr` it only measures."""
        all_metrics = self._run_pass(
            lambda worker, micro_batches: remote(worker, TrainWorker.train_step, micro_batches, role, objective, lr),
            self.split(samples, unit_size),
            role,
            updates=lr is not None,
        )
        return UpdateResult.from_ranks(all_metrics)

    def split(self, samples: Sequence[TrainingSample], unit_size: int = 1) -> list[RankMicroBatches]:
        """Returns each data-parallel rank's micro-batches. Each run of `unit_size` samples stays in one micro-batch."""
        by_dp_rank = packing.split(samples, self.config, max(self.dp_ranks) + 1, unit_size)
        self.last_split.micro_batches = list(chain.from_iterable(by_dp_rank))
        self.last_split.unit_size = unit_size
        return by_dp_rank

    def largest_micro_batch(self) -> int | None:
        """Returns `packing.largest_micro_batch` of the newest pass, or None before the first."""
        if self.last_split.micro_batches is None:
            return None
        return packing.largest_micro_batch(self.last_split.micro_batches, self.config, self.last_split.unit_size)

    def gpu_names(self) -> list[str]:
        return gather(remote(worker, TrainWorker.gpu_name) for worker in self.workers)

    def snapshot_reference(self) -> None:
        """Makes the policy's current weights the reference model."""
        gather(remote(worker, TrainWorker.snapshot_reference) for worker in self.workers)

    def reset_optimizer(self) -> None:
        gather(remote(worker, TrainWorker.reset_optimizer) for worker in self.workers)

    def export(self, folder: Path) -> None:
        gather(remote(worker, TrainWorker.export, folder) for worker in self.workers)

    def begin_save(self, folder: Path, contents: CheckpointContents, commit: CommitFn, *, copy: bool) -> None:
        """Has the workers write a checkpoint in the background. The first one calls `commit` once all have written."""
        gather(remote(worker, TrainWorker.begin_save, folder, contents, commit, copy) for worker in self.workers)

    def save_result(self, *, wait: bool, deadline: float | None = None) -> SaveResult | None:
        """Returns how the last save ended, or None if it has not."""
        # The first worker knows. The others are asked only so that a dead one is not waited for.
        workers = self.workers if wait else self.workers[:1]
        seconds = 1 if wait else 0
        while True:
            result = gather([remote(worker, TrainWorker.save_result, seconds) for worker in workers], deadline)[0]
            if result or not wait:
                return result

    def damaged_files(self, stored: StoredCheckpoint) -> list[str]:
        """Checks those files that `load` cannot check while it reads them. Each worker reads some."""
        names = stored.files_to_check_first
        damaged = gather(
            remote(worker, TrainWorker.damaged_files, stored, names[rank :: len(self.workers)])
            for rank, worker in enumerate(self.workers)
        )
        return list(chain.from_iterable(damaged))

    def load(self, folder: Path, contents: CheckpointContents) -> None:
        """Loads a checkpoint. After `CheckpointDamaged`, workers hold a part of it until another load or `reset`."""
        for damage in gather(remote(worker, TrainWorker.load, folder, contents) for worker in self.workers):
            if damage:
                raise damage

    def reset(self) -> None:
        """Builds the models anew from their pretrained files. It must come before the first weight sync."""
        gather(remote(worker, TrainWorker.reset) for worker in self.workers)

    def _run_pass(
        self,
        begin_call: Callable[[Handle[TrainWorker], MicroBatches], Ref[Result | PassAborted]],
        by_dp_rank: list[RankMicroBatches],
        role: ModelRole,
        *,
        updates: bool,
    ) -> list[Result]:
        """Returns each worker's output. While they work, the observer hears of their progress, and may abort them."""
        if self.observer and self.observer.should_abort(seconds_left=0):
            raise PassAborted
        if self.heartbeat:
            self.heartbeat.reset()
        started = CLOCK.now()
        num_reported = 0

        def poll() -> None:
            nonlocal num_reported
            if not (self.heartbeat and self.observer):
                return
            self.observer.on_wait()
            num_begun = self.heartbeat.begun()
            if num_begun > num_reported:
                num_reported = num_begun
                self.observer.on_micro_batch()
            seconds_each = (CLOCK.now() - started) / num_begun if num_begun else 0
            if self.observer.should_abort(seconds_left=seconds_each * (len(by_dp_rank[0]) - num_begun)):
                self.heartbeat.close()

        shares = [PlainData(micro_batches) for micro_batches in by_dp_rank]
        if len(self.workers) > len(shares):  # The workers of one data-parallel rank all read one copy.
            shares = list(map(in_object_store, shares))
        calls = [
            begin_call(worker, shares[dp_rank]) for worker, dp_rank in zip(self.workers, self.dp_ranks, strict=True)
        ]
        outputs = [output for output in gather_polling(calls, poll) if not isinstance(output, PassAborted)]
        if len(outputs) < len(calls):
            raise PassAborted
        if self.observer:
            self.observer.on_pass_end(ModelPass(role, by_dp_rank, updates, CLOCK.now() - started))
        return outputs
