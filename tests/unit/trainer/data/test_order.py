from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from nrl_trainer.data.order import interleaved, shuffled

WEIGHTS = st.lists(st.integers(1, 9), min_size=1, max_size=6)


@settings(max_examples=30)
@given(st.integers(1, 150), st.integers(0, 2**56))
def test_a_shuffle_has_each_row_once(size, seed):
    assert sorted(shuffled(position, size, seed) for position in range(size)) == list(range(size))


def test_a_shuffle_favours_no_order():
    orders = Counter(tuple(shuffled(position, 3, seed) for position in range(3)) for seed in range(300))
    assert len(orders) == 6
    assert all(30 < count < 70 for count in orders.values())
    tenths = Counter(shuffled(position, 10**9, 0) // 10**8 for position in range(1000))
    assert all(70 < tenths[tenth] < 130 for tenth in range(10))


@settings(max_examples=50)
@given(WEIGHTS, st.integers(0, 100), st.integers(0, 20))
def test_a_mixture_goes_on_from_any_cursor(weights, cursor, count):
    from_start = interleaved(weights, 0, cursor + count)
    assert interleaved(weights, cursor, count) == from_start[cursor:]
    for source in range(len(weights)):
        rows = [row for picked, row in from_start if picked == source]
        assert rows == list(range(len(rows)))


@settings(max_examples=50)
@given(WEIGHTS, st.integers(0, 10**15))
def test_each_window_of_a_mixture_has_the_exact_shares(weights, cursor):
    window = interleaved([weight / 10 for weight in weights], cursor, sum(weights))
    assert Counter(source for source, _ in window) == dict(enumerate(weights))


def test_a_mixture_is_spread_evenly():
    assert [source for source, _ in interleaved([500, 500], 0, 6)] == [0, 1] * 3
