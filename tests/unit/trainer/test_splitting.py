"""The arithmetic by which weights, tokens and prompts are shared out."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from nrl_trainer.backends.megatron.mapping import RowBlock
from nrl_trainer.backends.packed_batch import PackedBatch
from nrl_trainer.rollout.router import spread
from nrl_trainer.weights.buckets import plan
from tests.support.trainer.batches import groups, samples

sizes = st.integers(1, 9)


@given(st.lists(st.lists(sizes, max_size=3).map(tuple), min_size=1), st.integers(1, 4000))
def test_buckets_hold_each_weight_once_and_apart(shapes, limit):
    named = {f"layers.{at}": shape for at, shape in enumerate(shapes)}
    buckets = plan(named, torch.float32, limit)
    assert [name for bucket in buckets for name in bucket.shapes] == list(named)
    for bucket in buckets:
        assert bucket.size <= max(limit, 4 * max(map(math.prod, shapes)) + 63)
        weights = bucket.weights(torch.zeros(bucket.size, dtype=torch.uint8))
        for number, weight in enumerate(weights.values()):
            weight.fill_(number)
        assert all((weight == number).all() for number, weight in enumerate(weights.values()))
        assert {name: weight.shape for name, weight in weights.items()} == bucket.shapes


@given(sizes, sizes, sizes, st.lists(st.integers(0, 200)))
def test_however_the_optimizer_cuts_a_parameter_the_pieces_cover_its_block(first, height, width, cuts):
    parameter = torch.arange((first + height + 1) * width, dtype=torch.float32)
    block = RowBlock("w", (height + 2, width + 3), (2, 3), range(first, first + height), width, False)
    starts = sorted({0, *(cut % len(parameter) for cut in cuts)})
    whole = torch.zeros(block.global_shape)
    for start, shard in zip(starts, parameter.tensor_split(starts[1:]), strict=True):
        for piece in block.shards(shard, start):
            whole[piece.slices] += piece.tensor
    expected = torch.zeros(block.global_shape)
    expected[2:, 3:] = parameter.view(-1, width)[first : first + height]
    assert whole.equal(expected)


@given(st.integers(0, 99), st.integers(2, 4))
def test_context_parallel_ranks_get_the_tokens_that_megatrons_rope_assumes(seed, ranks):
    """Of each sample's 2 × ranks stretches, rank r has stretch r and the r-th from the end."""
    pack = [lesson.sample for lesson in samples(groups(seed))]
    whole = PackedBatch.of(pack, each=2 * ranks, total=4 * ranks)
    parts = [whole.zigzag(rank, ranks) for rank in range(ranks)]
    for rank, part in enumerate(parts):
        stretches = ((length // (2 * ranks), at) for length in whole.lengths for at in (rank, 2 * ranks - 1 - rank))
        assert part.positions.tolist() == [at * size + offset for size, at in stretches for offset in range(size)]
    learned = sorted(token for part in parts for token in part.targets[part.learned].tolist())
    assert learned == sorted(token for sample in pack for token in sample.completion.tokens)


@given(st.lists(st.integers(1, 500), min_size=1), st.integers(1, 9), st.integers(0, 99))
def test_prompts_are_spread_evenly(lengths, replicas, turn):
    homes = spread(lengths, replicas, turn)
    shares = [[n for n, home in zip(lengths, homes, strict=True) if home == at] for at in range(replicas)]
    counts = list(map(len, shares))
    tokens = list(map(sum, shares))
    assert sum(counts) == len(lengths)
    assert max(counts) - min(counts) <= 1
    assert max(tokens) - min(tokens) <= max(lengths)


def test_with_more_engines_than_prompts_they_take_turns():
    assert {home for turn in range(3) for home in spread([5, 5], 6, turn)} == set(range(6))
