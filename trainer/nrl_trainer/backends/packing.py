"""Divides an update's samples among the data-parallel ranks, and into micro-batches within a budget of tokens.

Sharded ranks run each micro-batch together, so all get the same number of them, some of which may be empty.
"""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from nrl_trainer import arrays
from nrl_trainer.algorithms.objectives import TrainingSample
from nrl_trainer.backends.protocol import BackendConfig, Packing

# Each sample keeps its own copy of a shared prefix's keys and values, which are at most about this share of the
# prefix's activations.
_PREFIX_COPY_COST = 1 / 16
# Whatever its size, a micro-batch reads all weights and adds to all gradients. By estimate, that takes as long as this
# many tokens do.
_MICRO_BATCH_COST = 512
Partition = list[list[list[int]]]  # [dp_rank][micro-batch], each a list of indices into what was packed.


class PackingUnit(NamedTuple):
    """Samples that must stay in one micro-batch: a single one, or a preference pair."""

    prompt: Hashable  # Units with the same prompt may compute it once.
    prefix_tokens: int  # The length of the prefix that they would share.
    other_tokens: int  # The tokens after that prefix, in all of its samples.
    num_samples: int = 1


def split(
    samples: Sequence[TrainingSample], config: BackendConfig, dp_size: int, unit_size: int = 1
) -> list[list[list[TrainingSample]]]:
    """Returns the samples as [dp_rank][micro-batch][sample]. Every `unit_size` samples stay together."""
    units = [samples[start : start + unit_size] for start in range(0, len(samples), unit_size)]
    budget = config.training.max_tokens_per_device * config.training.parallelism.context
    if config.packing is Packing.NONE:
        budget = 0  # Each unit then goes alone.
    if config.shares_prompts:
        partition = pack_by_prefix([_packing_unit(unit) for unit in units], dp_size, budget)
    else:
        partition = pack_by_length([sum(map(len, unit)) for unit in units], dp_size, budget)
    return [
        [[sample for index in micro_batch for sample in units[index]] for micro_batch in micro_batches]
        for micro_batches in partition
    ]


def largest_micro_batch(
    micro_batches: Sequence[Sequence[TrainingSample]], config: BackendConfig, unit_size: int
) -> int:
    """Returns the tokens of `maxTokensPerDevice` that the largest micro-batch takes, or 0 if it cannot be divided."""

    def tokens(samples: Sequence[TrainingSample]) -> int:
        if not config.shares_prompts:
            return sum(map(len, samples))
        units = [_packing_unit(samples[start : start + unit_size]) for start in range(0, len(samples), unit_size)]
        return _cost(units, range(len(units)))

    largest = max(micro_batches, key=tokens, default=())
    return tokens(largest) // config.training.parallelism.context if len(largest) > unit_size else 0


def pack_by_length(lengths: Sequence[int], dp_size: int, budget: int) -> Partition:
    """Packs the longest first, each into the emptiest micro-batch. One that is longer than `budget` goes alone."""
    micro_batches: list[list[int]] = []
    heap: list[tuple[int, int]] = []  # The tokens and the index of each micro-batch, with the emptiest on top.
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        fewest_tokens = heap[0][0] if heap else None
        if fewest_tokens is None or (fewest_tokens and fewest_tokens + lengths[index] > budget):
            for _ in range(dp_size):
                heapq.heappush(heap, (0, len(micro_batches)))
                micro_batches.append([])
        tokens, emptiest = heap[0]
        micro_batches[emptiest].append(index)
        heapq.heapreplace(heap, (tokens + lengths[index], emptiest))
    return _distribute(micro_batches, dp_size)


def pack_by_prefix(units: Sequence[PackingUnit], dp_size: int, budget: int) -> Partition:
    """Keeps the units of a prompt together, unless to part them makes the micro-batches fewer or more even.

    It tries several partitions, and returns the one that is fastest by estimate.
    """
    by_prompt: dict[Hashable, list[int]] = {}
    for index, unit in enumerate(units):
        by_prompt.setdefault(unit.prompt, []).append(index)
    groups = list(by_prompt.values())

    # Smaller chunks repeat their prefixes, but even out the ranks.
    tokens_per_rank = sum(_cost(units, group) for group in groups) / dp_size
    factors = (2, 1.5, 1, 0.5) if dp_size > 1 else (1,)
    chunk_limits = {min(budget, max(1, tokens_per_rank * factor)) for factor in factors}
    candidates = [_pack_chunks(units, groups, limit, dp_size, budget) for limit in sorted(chunk_limits, reverse=True)]
    in_order = [index for group in groups for index in group]
    candidates.append(_pack_in_order(units, in_order, dp_size, budget))
    return min(candidates, key=lambda partition: _estimated_time(units, partition))


def _packing_unit(samples: Sequence[TrainingSample]) -> PackingUnit:
    prompt = samples[0].sample.prompt
    tokens = sum(map(len, samples))
    if samples[0].sample.images or any(other.sample.prompt != prompt for other in samples[1:]):
        return PackingUnit(id(samples), 0, tokens, len(samples))  # It shares with no other unit.
    prefix_tokens = len(prompt) - 1
    return PackingUnit(arrays.ints(prompt).data, prefix_tokens, tokens - len(samples) * prefix_tokens, len(samples))


def _pack_chunks(
    units: Sequence[PackingUnit], groups: list[list[int]], chunk_limit: float, dp_size: int, budget: int
) -> Partition:
    """Cuts each prompt's units into chunks of up to `chunk_limit` tokens, and packs the chunks by their length."""
    chunks = [chunk for group in groups for chunk in _cut_evenly(units, group, chunk_limit)]
    partition = pack_by_length([_cost(units, chunk) for chunk in chunks], dp_size, budget)
    return [
        [[index for chunk_index in micro_batch for index in chunks[chunk_index]] for micro_batch in micro_batches]
        for micro_batches in partition
    ]


def _cut_evenly(units: Sequence[PackingUnit], group: list[int], limit: float) -> list[list[int]]:
    """Cuts one prompt's units into the fewest even chunks that fit in `limit`, or else into single units."""
    fewest = math.ceil(_cost(units, group) / limit)
    for count in range(fewest, len(group)):
        chunks = [group[start::count] for start in range(count)]
        if all(len(chunk) == 1 or _cost(units, chunk) <= limit for chunk in chunks):
            return chunks
    return [[index] for index in group]


def _pack_in_order(units: Sequence[PackingUnit], order: list[int], dp_size: int, budget: int) -> Partition:
    """Fills one micro-batch after the other, and parts a prompt's units wherever one is full."""
    ordered = [units[index] for index in order]
    totals = list(accumulate(map(_added_cost, ordered, [None, *ordered])))  # Up to each unit, were all packed together.

    def starts(limit: int) -> list[int]:
        """Returns the place in `order` at which each micro-batch begins."""
        places = []
        place = 0
        while place < len(ordered):
            places.append(place)
            room = limit - _added_cost(ordered[place], None)
            place = bisect_right(totals, totals[place] + room, place + 1)
        return places

    count = math.ceil(len(starts(budget)) / dp_size) * dp_size
    # The lowest limit that needs no more micro-batches gives the most even ones.
    lowest_limit = bisect_left(range(budget), True, key=lambda limit: len(starts(limit)) <= count)
    micro_batches = [order[start:end] for start, end in pairwise([*starts(lowest_limit), len(order)])]
    micro_batches += [[] for _ in range(count - len(micro_batches))]
    return _distribute(micro_batches, dp_size)


def _distribute(micro_batches: list[list[int]], dp_size: int) -> Partition:
    return [micro_batches[dp_rank::dp_size] for dp_rank in range(dp_size)]


def _estimated_time(units: Sequence[PackingUnit], partition: Partition) -> int:
    """The time of a pass, in tokens. Micro-batches that the ranks run together last as long as the largest."""
    return sum(
        _MICRO_BATCH_COST + max(_cost(units, micro_batch) for micro_batch in concurrent)
        for concurrent in zip(*partition, strict=True)
    )


def _cost(units: Sequence[PackingUnit], indices: Sequence[int]) -> int:
    """The tokens of the budget that these units take, if they are packed in this order."""
    packed = [units[index] for index in indices]
    predecessors = [None, *packed]
    return int(sum(map(_added_cost, packed, predecessors)))


def _added_cost(unit: PackingUnit, previous: PackingUnit | None) -> float:
    """The tokens that `unit` adds to a micro-batch that ends with `previous`."""
    if previous and previous.prompt == unit.prompt:
        return unit.other_tokens + unit.num_samples * unit.prefix_tokens * _PREFIX_COPY_COST
    return unit.prefix_tokens + unit.other_tokens + (unit.num_samples - 1) * unit.prefix_tokens * _PREFIX_COPY_COST
