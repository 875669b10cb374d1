"""The order of the training prompts without a curriculum, from which rounds need not be taken in sequence."""

from collections.abc import Collection, Sequence


class PositionOrder:
    """The positions in the data that have yet to be learned from: some that were passed over, and then all the rest.

    The cursor counts the positions that have been learned from.
    """

    def __init__(self, cursor: int, passed_over: Sequence[int] | None) -> None:
        self.passed_over = list(passed_over or ())
        self._first_unseen = cursor + len(self.passed_over)

    def upcoming(self, count: int) -> list[int]:
        """Returns the next `count` positions."""
        return [*self.passed_over, *range(self._first_unseen, self._first_unseen + count)][:count]

    def remove(self, positions: Collection[int]) -> None:
        """Marks these as learned from, and any earlier ones that are not as passed over."""
        first_unseen = max(self._first_unseen, max(positions) + 1)
        candidates = [*self.passed_over, *range(self._first_unseen, first_unseen)]
        self.passed_over = sorted(set(candidates) - set(positions))
        self._first_unseen = first_unseen
