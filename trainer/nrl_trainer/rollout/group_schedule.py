"""Decides when groups may begin and which ones a step learns from, so that none is dropped and none is too stale.

A group that begins with the weights of version `v` has the deadline `v + max_staleness`: the last version of the
trainer's weights that may learn from it. Each version takes at least one round of groups. The one invariant is that,
for every deadline, the groups that are due by then fit into the rounds that are left until then. `room` admits as many
groups as keep it, and `take_round` waits for a slow group only when going on without it would break it.
"""

from collections.abc import Iterable
from typing import Generic, TypeVar

Result = TypeVar("Result")


class GroupSchedule(Generic[Result]):
    """The groups that have begun and have not been learned from, by the position of each one's prompt in the data."""

    def __init__(self, round_size: int, max_staleness: int) -> None:
        self._round_size = round_size
        self._max_staleness = max_staleness
        self._deadlines: dict[int, int] = {}  # In the order of their admission, which is also that of the deadlines.
        self._results: dict[int, Result] = {}

    def __len__(self) -> int:
        return len(self._deadlines)

    def __contains__(self, position: int) -> bool:
        return position in self._deadlines

    @property
    def num_finished(self) -> int:
        return len(self._results)

    def room(self, version: int, engine_version: int, total_steps: int) -> int:
        """Returns how many more groups may begin, if the trainer is about to take a round with `version`."""
        last_version = min(engine_version + self._max_staleness, total_steps - 1)
        return max(0, (last_version - version + 1) * self._round_size - len(self))

    def admit(self, positions: Iterable[int], engine_version: int) -> None:
        self._deadlines |= dict.fromkeys(positions, engine_version + self._max_staleness)

    def finish(self, position: int, result: Result) -> None:
        assert position in self._deadlines, "only a group that has begun can end"
        self._results[position] = result

    def take_round(self, version: int) -> dict[int, Result] | None:
        """Removes and returns the oldest finished groups, or returns None if the trainer must wait for more."""
        chosen = [position for position in self._deadlines if position in self._results][: self._round_size]
        if len(chosen) < self._round_size:
            return None
        chosen_positions = set(chosen)
        left = {
            position: deadline for position, deadline in self._deadlines.items() if position not in chosen_positions
        }
        for num_due, deadline in enumerate(left.values(), 1):
            if num_due > (deadline - version) * self._round_size:
                return None
        self._deadlines = left
        return {position: self._results.pop(position) for position in chosen}
