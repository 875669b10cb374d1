"""All ranks as one policy."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nrl_trainer.backends.packing import Pack, pack
from nrl_trainer.backends.protocol import BackendConfig, Update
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

    def save(self, folder: Path) -> None:
        gather(rank.save.remote(folder) for rank in self.ranks)

    def load(self, folder: Path, step: int) -> None:
        gather(rank.load.remote(folder, step) for rank in self.ranks)
