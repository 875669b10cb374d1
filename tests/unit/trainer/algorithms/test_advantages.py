import pytest
from hypothesis import given
from hypothesis import strategies as st

from nrl_trainer.algorithms import advantages
from nrl_trainer.backends.packing import pack_by_length

REWARDS = st.floats(-1e6, 1e6)


@given(REWARDS, st.integers(2, 64))
def test_equal_rewards_have_exactly_no_advantage(reward, count):
    for estimator in (advantages.group_normalized, advantages.group_centered, advantages.leave_one_out):
        assert estimator([[reward] * count]) == [[0] * count]
    assert advantages.batch_normalized([[[0.0, reward]] * count], discount=1) == [[[0, 0]] * count]


@given(st.lists(REWARDS, min_size=2, max_size=16))
def test_advantages_are_centred_and_bounded(rewards):
    (normalized,) = advantages.group_normalized([rewards])
    assert sum(normalized) == pytest.approx(0, abs=1e-4)
    assert max(map(abs, normalized)) <= len(rewards) ** 0.5


@given(st.lists(st.integers(1, 50), min_size=1, max_size=40), st.integers(1, 8), st.integers(1, 120))
def test_packing_places_each_sample_once_within_the_budget(lengths, ranks, budget):
    shares = pack_by_length(lengths, ranks, budget)
    micro_batches = [micro_batch for share in shares for micro_batch in share]
    assert (len(shares), len({len(share) for share in shares})) == (ranks, 1)
    assert sorted(index for micro_batch in micro_batches for index in micro_batch) == list(range(len(lengths)))
    assert all(
        len(micro_batch) <= 1 or sum(lengths[index] for index in micro_batch) <= budget for micro_batch in micro_batches
    )
    assert all(any(share) for share in shares) or len(lengths) < ranks
