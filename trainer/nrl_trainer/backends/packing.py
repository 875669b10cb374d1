"""Shares a step's samples among ranks and forward passes."""

from collections.abc import Sequence

from nrl_trainer.samples import Sample

Pack = list[Sample]


def pack(samples: Sequence[Sample], ranks: int, budget: int) -> list[list[Pack]]:
    """For each rank, its packs of at most `budget` tokens. A longer sample goes alone.

    Sharded ranks run each pass together, so all get the same number of packs, some of which may be empty.
    """
    packs: list[Pack] = []
    sizes: list[int] = []
    for sample in sorted(samples, key=len, reverse=True):
        emptiest = min(range(len(packs)), key=sizes.__getitem__, default=None)
        if emptiest is None or (sizes[emptiest] and sizes[emptiest] + len(sample) > budget):
            emptiest = len(packs)
            packs += [[] for _ in range(ranks)]
            sizes += [0] * ranks
        packs[emptiest].append(sample)
        sizes[emptiest] += len(sample)
    return [packs[rank::ranks] for rank in range(ranks)]
