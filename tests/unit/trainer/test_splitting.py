"""The arithmetic by which weights, tokens and prompts are divided."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from nrl_trainer.backends.megatron.mapping import RowBlock
from nrl_trainer.backends.packed_batch import PackedBatch
from nrl_trainer.rollout.router import spread
from nrl_trainer.weights.buckets import plan_buckets
from tests.support.trainer.batches import groups, samples

sizes = st.integers(1, 9)


@given(st.lists(st.lists(sizes, max_size=3).map(tuple), min_size=1), st.integers(1, 4000))
def test_buckets_hold_each_weight_once_and_apart(shapes, limit):
    named = {f"layers.{layer}": shape for layer, shape in enumerate(shapes)}
    buckets = plan_buckets(named, torch.float32, limit)
    assert [name for bucket in buckets for name in bucket.shapes] == list(named)
    for bucket in buckets:
        assert bucket.size <= max(limit, 4 * max(map(math.prod, shapes)) + 63)
        weights = bucket.weights(torch.zeros(bucket.size, dtype=torch.uint8))
        for number, weight in enumerate(weights.values()):
            weight.fill_(number)
        assert all((weight == number).all() for number, weight in enumerate(weights.values()))
        assert {name: weight.shape for name, weight in weights.items()} == bucket.shapes


@given(sizes, sizes, sizes, st.lists(st.integers(0, 200)))
def test_however_the_optimizer_cuts_a_parameter_the_shards_cover_its_block(first, height, width, cuts):
    parameter = torch.arange((first + height + 1) * width, dtype=torch.float32)
    block = RowBlock("w", (height + 2, width + 3), (2, 3), range(first, first + height), width, False)
    starts = sorted({0, *(cut % len(parameter) for cut in cuts)})
    weight = torch.zeros(block.global_shape)
    for start, flat in zip(starts, parameter.tensor_split(starts[1:]), strict=True):
        for shard in block.shards(flat, start):
            weight[shard.slices] += shard.tensor
    expected = torch.zeros(block.global_shape)
    expected[2:, 3:] = parameter.view(-1, width)[first : first + height]
    assert weight.equal(expected)


@given(st.integers(0, 99), st.integers(2, 4))
def test_context_parallel_ranks_get_the_tokens_that_megatrons_rope_assumes(seed, ranks):
    """Of each sample's 2 × ranks chunks, rank r has chunk r and the r-th from the end."""
    micro_batch = [weighted.sample for weighted in samples(groups(seed))]
    packed = PackedBatch.of(micro_batch, segment_multiple=2 * ranks, total_multiple=4 * ranks)
    by_rank = [packed.zigzag(rank, ranks) for rank in range(ranks)]
    for rank, local in enumerate(by_rank):
        chunks = ((length // (2 * ranks), chunk) for length in packed.lengths for chunk in (rank, 2 * ranks - 1 - rank))
        assert local.positions.tolist() == [chunk * size + offset for size, chunk in chunks for offset in range(size)]
    loss_tokens = sorted(token for local in by_rank for token in local.targets[local.loss_mask].tolist())
    assert loss_tokens == sorted(token for sample in micro_batch for token in sample.completion.tokens)


@given(st.lists(st.integers(1, 500), min_size=1), st.integers(1, 9), st.integers(0, 99))
def test_prompts_are_spread_evenly(lengths, replicas, turn):
    engines = spread(lengths, [(0, 0)] * replicas, turn)
    lengths_by_engine = [
        [length for length, engine in zip(lengths, engines, strict=True) if engine == index]
        for index in range(replicas)
    ]
    counts = list(map(len, lengths_by_engine))
    tokens = list(map(sum, lengths_by_engine))
    assert sum(counts) == len(lengths)
    assert max(counts) - min(counts) <= 1
    assert max(tokens) - min(tokens) <= max(lengths)


def test_with_more_engines_than_prompts_the_engines_rotate():
    assert {engine for turn in range(3) for engine in spread([5, 5], [(0, 0)] * 6, turn)} == set(range(6))


def test_new_prompts_go_to_the_engines_with_the_least_unfinished_work():
    assert sorted(spread([5] * 4, [(3, 15), (0, 0), (2, 10)], 0)) == [1, 1, 1, 2]
