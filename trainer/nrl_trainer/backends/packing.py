"""Shares a step's samples among ranks and forward passes."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from nrl_trainer.algorithms.objectives import TrainingSample
from nrl_trainer.backends.protocol import BackendConfig

# Each sample keeps its own copy of a stem's keys and values, which are at most about this share of its activations.
_COPY = 1 / 16
# Whatever its size, a pass reads all weights and adds to all gradients. By estimate, as long as this many tokens take.
_PASS_COST = 512
Shares = list[list[list[int]]]  # For each rank, its packs, as indices.


class PackingUnit(NamedTuple):
    """Samples that must stay in one pack."""

    prompt: Hashable  # Items with the same one may compute it once.
    stem: int  # The tokens that they would share.
    rest: int  # All others, of all its samples.
    samples: int = 1


def split(
    lessons: Sequence[TrainingSample], config: BackendConfig, shares: int, together: int = 1
) -> list[list[list[TrainingSample]]]:
    """The packs of each share of a batch. Each run of `together` lessons stays in one pack."""
    runs = [lessons[at : at + together] for at in range(0, len(lessons), together)]
    budget = config.training.max_tokens_per_device * config.training.parallelism.context
    if config.shares_prompts:
        packs = pack_by_prefix(list(map(_item, runs)), shares, budget)
    else:
        packs = pack_by_length([sum(map(len, run)) for run in runs], shares, budget)
    return [[[lesson for index in each for lesson in runs[index]] for each in share] for share in packs]


def _item(run: Sequence[TrainingSample]) -> PackingUnit:
    prompt = run[0].sample.prompt
    tokens = sum(map(len, run))
    if any(lesson.sample.prompt != prompt for lesson in run):
        return PackingUnit(id(run), 0, tokens, len(run))
    return PackingUnit(tuple(prompt), len(prompt) - 1, tokens - len(run) * (len(prompt) - 1), len(run))


def pack_by_prefix(items: Sequence[PackingUnit], ranks: int, budget: int) -> Shares:
    """As `pack`. The items of a prompt stay together, unless to part them makes the passes fewer or more even."""
    by_prompt: dict[Hashable, list[int]] = {}
    for index, item in enumerate(items):
        by_prompt.setdefault(item.prompt, []).append(index)
    families = list(by_prompt.values())

    def size(some: Sequence[int]) -> int:
        return _size([items[at] for at in some])

    def cut(family: list[int], limit: float) -> Iterator[list[int]]:
        """Into the fewest even parts that fit."""
        for count in range(min(len(family), math.ceil(size(family) / limit)), len(family) + 1):
            parts = [family[at::count] for at in range(count)]
            if count == len(family) or all(len(part) == 1 or size(part) <= limit for part in parts):
                yield from parts
                return

    def of_parts(limit: float) -> Shares:
        parts = [part for family in families for part in cut(family, limit)]
        shares = pack_by_length(list(map(size, parts)), ranks, budget)
        return [[[index for at in each for index in parts[at]] for each in share] for share in shares]

    def time(shares: Shares) -> int:
        """In tokens. Each pass lasts as long as its largest pack."""
        return sum(_PASS_COST + max(map(size, turn)) for turn in zip(*shares, strict=True))

    # Smaller parts repeat their stems, but even out the ranks.
    even = sum(map(size, families)) / ranks
    limits = {min(budget, max(1, even * share)) for share in ((2, 1.5, 1, 0.5) if ranks > 1 else (1,))}
    in_order = [index for family in families for index in family]
    return min([*map(of_parts, sorted(limits, reverse=True)), _fill(items, in_order, ranks, budget)], key=time)


def _fill(items: Sequence[PackingUnit], order: list[int], ranks: int, budget: int) -> Shares:
    """Fills one pack after the other, and parts a prompt's items wherever a pack is full."""

    def packs_within(limit: int) -> list[list[int]]:
        packs: list[list[int]] = []
        size = 0.0
        for index in order:
            size += _added_size(items[index], items[packs[-1][-1]] if packs else None)
            if not packs or size > limit:
                packs.append([])
                size = _added_size(items[index], None)
            packs[-1].append(index)
        return packs

    count = math.ceil(len(packs_within(budget)) / ranks) * ranks
    # The lowest limit that takes no more passes gives the most even packs.
    packs = packs_within(bisect_left(range(budget), True, key=lambda limit: len(packs_within(limit)) <= count))
    packs += [[] for _ in range(count - len(packs))]
    return [packs[rank::ranks] for rank in range(ranks)]


def _size(items: Sequence[PackingUnit]) -> int:
    """Of a pack, in tokens."""
    return int(sum(map(_added_size, items, [None, *items])))


def _added_size(item: PackingUnit, previous: PackingUnit | None) -> float:
    if previous and previous.prompt == item.prompt:
        return item.rest + item.samples * item.stem * _COPY
    return item.stem + item.rest + (item.samples - 1) * item.stem * _COPY


def pack_by_length(lengths: Sequence[int], ranks: int, budget: int) -> Shares:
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
