"""All ranks as one policy."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nrl_api.checkpoints import Stored
from nrl_trainer.backends.packing import Pack, pack
from nrl_trainer.backends.protocol import BackendConfig, Commit, Update, Written
from nrl_trainer.calls import gather
from nrl_trainer.samples import Sample


@dataclass(frozen=True)
class Policy:
    config: BackendConfig
    ranks: list[Any]
    shares: list[int]  # For each rank, the share of a batch that it works on.

    def learn(self, samples: Sequence[Sample]) -> Update:
        packs, reply_tokens = self.split(samples), sum(len(sample.reply.tokens) for sample in samples)
        ranks = zip(self.ranks, self.shares, strict=True)
        update: Update = gather(rank.learn.remote(packs[share], reply_tokens) for rank, share in ranks)[0]
        return update

    def split(self, samples: Sequence[Sample]) -> list[list[Pack]]:
        """The packs of each share."""
        training = self.config.training
        # A sample without advantage adds only to the count. One always runs, so that the log-prob gap is measured.
        useful = [sample for sample in samples if sample.advantage] or samples[:1]
        return pack(useful, max(self.shares) + 1, training.max_tokens_per_device * training.parallelism.context)

    def export(self, folder: Path) -> None:
        gather(rank.export.remote(folder) for rank in self.ranks)

    def save(self, folder: Path, commit: Commit, *, copy: bool) -> None:
        """Only begins it."""
        gather(rank.save.remote(folder, commit, copy) for rank in self.ranks)

    def written(self, *, wait: bool, deadline: float | None = None) -> Written | None:
        """How the last save ended, if it has."""
        while True:
            # The others are asked only so that a dead one does not go unnoticed.
            asked = (rank.written.remote(1 if wait else 0) for rank in (self.ranks if wait else self.ranks[:1]))
            written: Written | None = gather(asked, deadline)[0]
            if written or not wait:
                return written

    def damaged_files(self, stored: Stored) -> list[str]:
        """Each rank reads a share."""
        names, count = sorted(stored.manifest.files), len(self.ranks)
        found = gather(rank.damaged_files.remote(stored, names[at::count]) for at, rank in enumerate(self.ranks))
        return [name for some in found for name in some]

    def load(self, folder: Path, step: int | None) -> None:
        gather(rank.load.remote(folder, step) for rank in self.ranks)
