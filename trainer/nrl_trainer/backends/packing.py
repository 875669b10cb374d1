"""Shares a step's samples among ranks and forward passes."""

from collections.abc import Sequence


def pack(lengths: Sequence[int], ranks: int, budget: int) -> list[list[list[int]]]:
    """For each rank, its packs of at most `budget` tokens, as indices into `lengths`. A longer one goes alone.

    Sharded ranks run each pass together, so all get the same number of packs, some of which may be empty.
    """
    packs: list[list[int]] = []
    sizes: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        emptiest = min(range(len(packs)), key=sizes.__getitem__, default=None)
        if emptiest is None or (sizes[emptiest] and sizes[emptiest] + lengths[index] > budget):
            emptiest = len(packs)
            packs += [[] for _ in range(ranks)]
            sizes += [0] * ranks
        packs[emptiest].append(index)
        sizes[emptiest] += lengths[index]
    return [packs[rank::ranks] for rank in range(ranks)]
