"""All ranks as one policy."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

from nrl_api.storage.checkpoints import StoredCheckpoint
from nrl_trainer.actors.calls import gather, gather_polling
from nrl_trainer.actors.heartbeat import HeartbeatServer
from nrl_trainer.algorithms.objectives import Objective, TrainingSample
from nrl_trainer.algorithms.training_batch import ModelRole
from nrl_trainer.backends import packing
from nrl_trainer.backends.protocol import (
    BackendConfig,
    CheckpointContents,
    CommitFn,
    PassAborted,
    RankMetrics,
    SaveResult,
)
from nrl_trainer.debugging import CLOCK
from nrl_trainer.samples import Sample

Share = list[list[TrainingSample]]  # The micro-batches of one data-parallel rank.


@dataclass(frozen=True)
class UpdateResult:
    loss: float
    means: dict[str, float]
    grad_norm: float

    @property
    def skipped(self) -> bool:
        """Whether the gradient was not finite, so that the ranks left the weights and Adam's state as they were."""
        return not math.isfinite(self.grad_norm)

    @classmethod
    def of(cls, tallies: Sequence[RankMetrics]) -> "UpdateResult":
        sums: dict[str, tuple[float, int]] = {}
        for name, (total, count) in (item for tally in tallies for item in tally.totals.items()):
            before = sums.get(name, (0.0, 0))
            sums[name] = before[0] + total, before[1] + count
        means = {name: total / count for name, (total, count) in sums.items()}
        return cls(sum(tally.loss for tally in tallies), means, tallies[0].grad_norm)


@dataclass(frozen=True)
class ModelPass:
    """A run of one model over some samples, on all ranks."""

    which: ModelRole
    shares: list[Share]
    updates: bool  # Whether it went backward too, and ended with an optimizer step.
    seconds: float

    @property
    def micro_batch_seconds(self) -> float:
        return self.seconds / max(1, len(self.shares[0]))


class PassObserver(Protocol):
    """Follows the ranks' passes from the driver."""

    def advanced(self) -> None:
        """A rank has begun another micro-batch."""

    def ended(self, finished: ModelPass) -> None: ...

    def should_abandon(self, seconds_left: float) -> bool:
        """Asked before a pass and during it. `seconds_left` is a low estimate of what the pass still needs."""


@dataclass(frozen=True)
class TrainGroup:
    config: BackendConfig
    ranks: list[Any]
    shares: list[int]  # For each rank, the share of a batch that it works on.
    heartbeat: HeartbeatServer | None = None  # The one that the ranks were started with.
    observer: PassObserver | None = None  # If it says so, `read` and `learn` raise `PassAborted`.

    def read(self, samples: Sequence[Sample], which: ModelRole, *, together: int = 1) -> list[list[float]]:
        """For each sample, the log-probs or values of its own tokens."""
        lessons = [TrainingSample(sample) for sample in samples]
        found = dict[int, list[float]]()
        shares = self.split(lessons, together)
        answers = self._run_pass(lambda rank, share: rank.read.remote(share, which), shares, which, updates=False)
        for share, answer in zip(self.shares, answers, strict=True):
            if answer is not None:
                found |= dict(zip(map(id, chain(*shares[share])), chain(*answer), strict=True))
        return [found[id(lesson)] for lesson in lessons]

    def learn(
        self,
        lessons: Sequence[TrainingSample],
        objective: Objective,
        rate: float | None,
        *,
        which: ModelRole = "policy",
        together: int = 1,
    ) -> UpdateResult:
        """One update. Without a `rate` it only measures."""

        def call(rank: Any, share: Share) -> Any:
            return rank.learn.remote(share, which, objective, rate)

        return UpdateResult.of(self._run_pass(call, self.split(lessons, together), which, updates=rate is not None))

    def _run_pass(
        self, call: Callable[[Any, Share], Any], shares: list[Share], which: ModelRole, *, updates: bool
    ) -> list[Any]:
        """Returns each rank's answer."""
        if self.observer and self.observer.should_abandon(seconds_left=0):
            raise PassAborted
        if self.heartbeat:
            self.heartbeat.reset()
        started = CLOCK.now()
        reported = 0

        def poll() -> None:
            nonlocal reported
            if not (self.heartbeat and self.observer):
                return
            begun = self.heartbeat.begun()
            if begun > reported:
                reported = begun
                self.observer.advanced()
            pace = (CLOCK.now() - started) / begun if begun else 0
            if self.observer.should_abandon(seconds_left=pace * (len(shares[0]) - begun)):
                self.heartbeat.close()

        calls = [call(rank, shares[share]) for rank, share in zip(self.ranks, self.shares, strict=True)]
        answers = gather_polling(calls, poll)
        if any(isinstance(answer, PassAborted) for answer in answers):
            raise PassAborted
        if self.observer:
            self.observer.ended(ModelPass(which, shares, updates, CLOCK.now() - started))
        return answers

    def split(self, lessons: Sequence[TrainingSample], together: int = 1) -> list[Share]:
        """The packs of each share. Each run of `together` lessons stays in one pack."""
        return packing.split(lessons, self.config, max(self.shares) + 1, together)

    def gpu_names(self) -> list[str]:
        return gather(rank.gpu_name.remote() for rank in self.ranks)

    def snapshot_reference(self) -> None:
        gather(rank.snapshot_reference.remote() for rank in self.ranks)

    def reset_optimizer(self) -> None:
        gather(rank.reset_optimizer.remote() for rank in self.ranks)

    def export(self, folder: Path) -> None:
        gather(rank.export.remote(folder) for rank in self.ranks)

    def save(self, folder: Path, contents: CheckpointContents, commit: CommitFn, *, copy: bool) -> None:
        """Only begins it."""
        gather(rank.save.remote(folder, contents, commit, copy) for rank in self.ranks)

    def written(self, *, wait: bool, deadline: float | None = None) -> SaveResult | None:
        """How the last save ended, if it has."""
        while True:
            # The others are asked only so that a dead one does not go unnoticed.
            asked = (rank.written.remote(1 if wait else 0) for rank in (self.ranks if wait else self.ranks[:1]))
            written: SaveResult | None = gather(asked, deadline)[0]
            if written or not wait:
                return written

    def damaged_files(self, stored: StoredCheckpoint) -> list[str]:
        """Checks the files that `load` cannot check while it reads them. Each rank reads a share."""
        names = stored.files_to_check_first
        count = len(self.ranks)
        found = gather(rank.damaged_files.remote(stored, names[at::count]) for at, rank in enumerate(self.ranks))
        return [name for some in found for name in some]

    def load(self, folder: Path, contents: CheckpointContents) -> None:
        """After `Damaged`, the ranks hold a part of the checkpoint until they load as much again or `reset`."""
        for damage in filter(None, gather(rank.load.remote(folder, contents) for rank in self.ranks)):
            raise damage

    def reset(self) -> None:
        """Builds the models anew from their own files. It must come before the first sync."""
        gather(rank.reset.remote() for rank in self.ranks)
