"""Orders rows. Each function gives any position of its order directly, so a cursor is all that a checkpoint keeps."""

import hashlib
import math
from collections.abc import Sequence
from fractions import Fraction

_FEISTEL_ROUNDS = 8
_HALF = Fraction(1, 2)


def shuffled(position: int, size: int, seed: int) -> int:
    """Returns the item at `position` in a permutation of `range(size)`.

    The permutation is a Feistel network on enough bits, applied again until its result is in range.
    """
    half_bits = max(3, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1
    while True:
        left = position >> half_bits
        right = position & mask
        for round_number in range(_FEISTEL_ROUNDS):
            noise = hashlib.blake2b(b"%d %d %d" % (seed, round_number, right), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(noise)) & mask
        position = left << half_bits | right
        if position < size:
            return position


def interleaved(weights: Sequence[float], cursor: int, count: int) -> list[tuple[int, int]]:
    """Returns for `count` positions of a mixture from `cursor` on: the source, and how many rows it has given before.

    A source's rows are due at even intervals of 1 / weight, and all are taken in the order in which they are due.
    """
    rates = [Fraction(str(weight)) for weight in weights]
    # Rounding gives no source half a row too many, so what was due by then is no more than `cursor` rows.
    start_time = max(0, cursor - len(rates)) / sum(rates, Fraction())
    rows_taken = [math.floor(start_time * rate + _HALF) for rate in rates]
    due_times = [(rows + _HALF) / rate for rows, rate in zip(rows_taken, rates, strict=True)]
    picks = []
    for position in range(sum(rows_taken), cursor + count):
        source = due_times.index(min(due_times))
        if position >= cursor:
            picks.append((source, rows_taken[source]))
        rows_taken[source] += 1
        due_times[source] += 1 / rates[source]
    return picks
