"""Shares a step's samples among ranks and forward passes."""

import heapq
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from nrl_trainer.algorithms.objectives import Lesson
from nrl_trainer.backends.protocol import BackendConfig

# Each sample keeps its own copy of a stem's keys and values, which are at most about this share of its activations.
_COPY = 1 / 16


class Item(NamedTuple):
    """Samples that must stay in one pack."""

    prompt: Hashable  # Items with the same one may compute it once.
    stem: int  # The tokens that they would share.
    rest: int  # All others, of all its samples.
    samples: int = 1


def split(lessons: Sequence[Lesson], config: BackendConfig, shares: int, together: int = 1) -> list[list[list[Lesson]]]:
    """The packs of each share of a batch. Each run of `together` lessons stays in one pack."""
    runs = [lessons[at : at + together] for at in range(0, len(lessons), together)]
    budget = config.training.max_tokens_per_device * config.training.parallelism.context
    if config.shares_prompts:
        packs = pack_sharing(list(map(_item, runs)), shares, budget)
    else:
        packs = pack([sum(map(len, run)) for run in runs], shares, budget)
    return [[[lesson for index in each for lesson in runs[index]] for each in share] for share in packs]


def _item(run: Sequence[Lesson]) -> Item:
    prompt, tokens = run[0].sample.prompt, sum(map(len, run))
    if any(lesson.sample.prompt != prompt for lesson in run):
        return Item(id(run), 0, tokens, len(run))
    return Item(tuple(prompt), len(prompt) - 1, tokens - len(run) * (len(prompt) - 1), len(run))


def pack_sharing(items: Sequence[Item], ranks: int, budget: int) -> list[list[list[int]]]:
    """As `pack`. The items of a prompt stay together, as far as that leaves no pass too large and no rank idle."""
    families: dict[Hashable, list[int]] = {}
    for index, item in enumerate(items):
        families.setdefault(item.prompt, []).append(index)

    def size(some: Sequence[int]) -> int:
        stem, copies = items[some[0]].stem, sum(items[at].samples for at in some) - 1
        return stem + sum(items[at].rest for at in some) + int(copies * stem * _COPY)

    def cut(family: list[int], limit: float) -> Iterator[list[int]]:
        """Into the fewest even parts that fit."""
        for count in range(min(len(family), math.ceil(size(family) / limit)), len(family) + 1):
            parts = [family[at::count] for at in range(count)]
            if count == len(family) or all(len(part) == 1 or size(part) <= limit for part in parts):
                yield from parts
                return

    def plan(limit: float) -> tuple[int, list[list[list[int]]]]:
        """With the time that it takes: each pass lasts as long as its largest pack."""
        parts = [part for family in families.values() for part in cut(family, limit)]
        sizes = list(map(size, parts))
        shares = pack(sizes, ranks, budget)
        time = sum(max(sum(sizes[at] for at in each) for each in turn) for turn in zip(*shares, strict=True))
        return time, [[[index for at in each for index in parts[at]] for each in share] for share in shares]

    # Smaller parts repeat their stems, but even out the ranks.
    even = sum(map(size, families.values())) / ranks
    limits = {min(budget, max(1, even * share)) for share in ((2, 1.5, 1, 0.5) if ranks > 1 else (1,))}
    return min(map(plan, sorted(limits, reverse=True)), key=lambda each: each[0])[1]


def pack(lengths: Sequence[int], ranks: int, budget: int) -> list[list[list[int]]]:
    """For each rank, its packs of at most `budget` tokens, as indices into `lengths`. A longer one goes alone.

    Sharded ranks run each pass together, so all get the same number of packs, some of which may be empty.
    """
    packs: list[list[int]] = []
    sizes: list[tuple[int, int]] = []  # A heap, with each pack's place.
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if not sizes or (sizes[0][0] and sizes[0][0] + lengths[index] > budget):
            for _ in range(ranks):
                heapq.heappush(sizes, (0, len(packs)))
                packs.append([])
        size, emptiest = sizes[0]
        packs[emptiest].append(index)
        heapq.heapreplace(sizes, (size + lengths[index], emptiest))
    return [packs[rank::ranks] for rank in range(ranks)]
