"""The order of rows. Each function gives any place of it directly, so a cursor is all that a checkpoint keeps."""

import hashlib
import math
from collections.abc import Sequence
from fractions import Fraction

_ROUNDS = 8
_HALF = Fraction(1, 2)


def shuffled(place: int, size: int, seed: int) -> int:
    """A permutation of `range(size)`: a Feistel network on enough bits, applied until its result is in range."""
    bits = max(3, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    while True:
        left = place >> bits
        right = place & mask
        for turn in range(_ROUNDS):
            noise = hashlib.blake2b(b"%d %d %d" % (seed, turn, right), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(noise)) & mask
        if (place := left << bits | right) < size:
            return place


def interleaved(weights: Sequence[float], cursor: int, count: int) -> list[tuple[int, int]]:
    """For each place from `cursor` on: its source, and how many rows that source has given before.

    A source's rows are due at even intervals of 1 / weight, and all are dealt in the order in which they are due.
    """
    shares = [Fraction(str(weight)) for weight in weights]
    # Rounding gives no source half a row too many, so what was due by then is no more than `cursor` rows.
    time = max(0, cursor - len(shares)) / sum(shares, Fraction())
    given = [math.floor(time * share + _HALF) for share in shares]
    due = [(rows + _HALF) / share for rows, share in zip(given, shares, strict=True)]
    found = []
    for place in range(sum(given), cursor + count):
        source = due.index(min(due))
        if place >= cursor:
            found.append((source, given[source]))
        given[source] += 1
        due[source] += 1 / shares[source]
    return found
