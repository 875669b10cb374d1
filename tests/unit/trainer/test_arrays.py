import copy
import math
import pickle
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nrl_trainer import arrays
from nrl_trainer.samples import Completion, Request, Sample, Scoring, TokenScores

token_lists = st.lists(st.integers(0, 2**31 - 1))


@given(token_lists, st.slices(8))
def test_an_array_reads_as_its_list_does(tokens, part):
    compact = arrays.ints(tokens)
    assert len(compact) == len(tokens)
    assert list(compact) == tokens
    assert list(reversed(compact)) == tokens[::-1]
    assert list(compact[part]) == tokens[part]
    assert [compact[index] for index in range(-len(tokens), len(tokens))] == tokens * 2
    assert np.asarray(compact).tolist() == tokens


@given(token_lists, token_lists)
def test_arrays_are_equal_and_joined_as_their_lists_are(first, second):
    assert (arrays.ints(first) == arrays.ints(second)) == (first == second)
    assert (first == arrays.ints(second)) == (first == second)
    assert arrays.ints(first) == first
    assert arrays.ints(first) != [*first, 0]
    assert list(arrays.join_ints([arrays.ints(first), second])) == first + second


@given(st.lists(st.floats(allow_nan=False)), st.lists(st.floats(allow_nan=False, width=32)))
def test_no_float_is_rounded(wide, narrow):
    joined = arrays.join_floats([arrays.floats(wide), arrays.floats(narrow)])
    assert [struct.pack("d", number) for number in joined] == [struct.pack("d", number) for number in wide + narrow]


@pytest.mark.parametrize(
    ("numbers", "bytes_each"), [([-0.5, -math.inf, math.nan], 4), ([-0.5, 0.1], 8), ([1e300], 8), ([1e-300], 8)]
)
def test_floats_take_four_bytes_where_that_is_exact(numbers, bytes_each):
    assert len(arrays.floats(numbers).data) == bytes_each * len(numbers)


@pytest.mark.parametrize(("token", "error"), [(1.5, TypeError), ("1", TypeError), (2**31, OverflowError)])
def test_what_is_no_token_id_is_refused(token, error):
    with pytest.raises(error):
        arrays.ints([token])


def test_each_field_with_a_number_for_each_token_is_compact():
    completion = Completion([1, 2], [-1.0, -2.0], loss_mask=[False, True], kept_counts=[3, 4])
    fields = [completion.tokens, completion.logprobs, completion.loss_mask, completion.kept_counts]
    fields += [Sample([1], completion).prompt, Request([1], 0).prompt, Scoring([1]).positions]
    fields += [TokenScores([-1.0]).logprobs, completion.learned_tokens, completion.rollout_logprobs]
    assert [len(field.data) for field in fields] == [8, 8, 2, 8, 4, 4, 4, 4, 4, 4]
    assert completion.loss_mask[1] is True
    assert copy.deepcopy(completion) == completion


def test_a_received_completion_keeps_nothing_of_the_buffers_that_it_came_in():
    """With Ray, those are in the object store, where an engine's node has put them."""
    sent = Completion(list(range(1000)), [-0.5] * 1000)
    buffers = []
    pickled = pickle.dumps(sent, protocol=5, buffer_callback=buffers.append)
    assert len(pickled) < 1000
    store = [bytearray(buffer) for buffer in buffers]
    received = pickle.loads(pickled, buffers=store)
    for buffer in store:
        buffer.clear()  # This raises while anything has a view of it.
    assert received == sent
