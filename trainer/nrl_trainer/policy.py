"""All ranks as one policy."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from nrl_api.checkpoints import Stored
from nrl_trainer.algorithms.lessons import Which
from nrl_trainer.algorithms.objectives import Lesson, Objective
from nrl_trainer.backends.packing import Item, pack, pack_sharing
from nrl_trainer.backends.protocol import BackendConfig, Commit, Contents, Tally, Written
from nrl_trainer.calls import gather
from nrl_trainer.samples import Sample


@dataclass(frozen=True)
class Update:
    loss: float
    means: dict[str, float]
    grad_norm: float

    @classmethod
    def of(cls, tallies: Sequence[Tally]) -> "Update":
        sums: dict[str, tuple[float, int]] = {}
        for name, (total, count) in (item for tally in tallies for item in tally.totals.items()):
            before = sums.get(name, (0.0, 0))
            sums[name] = before[0] + total, before[1] + count
        means = {name: total / count for name, (total, count) in sums.items()}
        return cls(sum(tally.loss for tally in tallies), means, tallies[0].grad_norm)


@dataclass(frozen=True)
class Policy:
    config: BackendConfig
    ranks: list[Any]
    shares: list[int]  # For each rank, the share of a batch that it works on.

    def read(self, samples: Sequence[Sample], which: Which, *, together: int = 1) -> list[list[float]]:
        """For each sample, the log-probs or values of its own tokens."""
        lessons, found = [Lesson(sample) for sample in samples], dict[int, list[float]]()
        shares = self.split(lessons, together)
        answers = gather(rank.read.remote(shares[at], which) for rank, at in zip(self.ranks, self.shares, strict=True))
        for share, answer in zip(self.shares, answers, strict=True):
            if answer is not None:
                found |= dict(zip(map(id, chain(*shares[share])), chain(*answer), strict=True))
        return [found[id(lesson)] for lesson in lessons]

    def learn(
        self,
        lessons: Sequence[Lesson],
        objective: Objective,
        rate: float | None,
        *,
        which: Which = "policy",
        together: int = 1,
    ) -> Update:
        """One update. Without a `rate` it only measures."""
        shares, ranks = self.split(lessons, together), zip(self.ranks, self.shares, strict=True)
        return Update.of(gather(rank.learn.remote(shares[share], which, objective, rate) for rank, share in ranks))

    def split(self, lessons: Sequence[Lesson], together: int = 1) -> list[list[list[Lesson]]]:
        """The packs of each share. Each run of `together` lessons stays in one pack."""
        runs = [lessons[at : at + together] for at in range(0, len(lessons), together)]
        budget = self.config.training.max_tokens_per_device * self.config.training.parallelism.context
        if self.config.shares_prompts:
            shares = pack_sharing(list(map(_item, runs)), max(self.shares) + 1, budget)
        else:
            shares = pack([sum(map(len, run)) for run in runs], max(self.shares) + 1, budget)
        return [[[lesson for index in each for lesson in runs[index]] for each in share] for share in shares]

    def become_the_reference(self) -> None:
        gather(rank.become_the_reference.remote() for rank in self.ranks)

    def start_afresh(self) -> None:
        gather(rank.start_afresh.remote() for rank in self.ranks)

    def export(self, folder: Path) -> None:
        gather(rank.export.remote(folder) for rank in self.ranks)

    def save(self, folder: Path, contents: Contents, commit: Commit, *, copy: bool) -> None:
        """Only begins it."""
        gather(rank.save.remote(folder, contents, commit, copy) for rank in self.ranks)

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

    def load(self, folder: Path, contents: Contents) -> None:
        gather(rank.load.remote(folder, contents) for rank in self.ranks)


def _item(run: Sequence[Lesson]) -> Item:
    prompt, tokens = run[0].sample.prompt, sum(map(len, run))
    if any(lesson.sample.prompt != prompt for lesson in run):
        return Item(id(run), 0, tokens, len(run))
    return Item(tuple(prompt), len(prompt) - 1, tokens - len(run) * (len(prompt) - 1), len(run))
