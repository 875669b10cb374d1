"""What the status needs of a program's steps, in memory that does not grow with their number."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from nrl_api.status import MAX_CURVE_POINTS
from nrl_api.storage.run_directory import Row

_SUMMED = ("reward", "loss", "stepSeconds")
_MOST_STRETCHES = 1024
_NEWEST_KEPT_SINGLE = 32  # They give the time left, and are those that a program reports again.


@dataclass(slots=True)
class Stretch:
    """Consecutive lines of `metrics.jsonl`. In a run of up to a thousand steps, each is one line."""

    size: int  # In bytes.
    rows: int
    first_step: int
    last_step: int
    sums: dict[str, float]
    counts: dict[str, int]

    @classmethod
    def of(cls, row: Row, size: int) -> "Stretch":
        sums = {name: row.get(name, 0.0) for name in _SUMMED}
        counts = {name: int(name in row) for name in _SUMMED}
        return cls(size, 1, int(row["step"]), int(row["step"]), sums, counts)

    def absorb(self, later: "Stretch") -> None:
        self.size += later.size
        self.rows += later.rows
        self.last_step = later.last_step
        for name in _SUMMED:
            self.sums[name] += later.sums[name]
            self.counts[name] += later.counts[name]

    def means(self) -> Row:
        return {name: self.sums[name] / count for name, count in self.counts.items() if count}


class History:
    def __init__(self) -> None:
        self.stretches: list[Stretch] = []
        self.size = 0  # Of all their lines.

    def add(self, row: Row, size: int) -> None:
        self.stretches.append(Stretch.of(row, size))
        self.size += size
        if len(self.stretches) > _MOST_STRETCHES:
            self._compact()

    def drop_after(self, step: int) -> bool:
        """Returns whether that took earlier steps along, which the caller must then read again from `size` on."""
        took_earlier_steps = False
        while self.stretches and self.stretches[-1].last_step > step:
            dropped = self.stretches.pop()
            self.size -= dropped.size
            took_earlier_steps = dropped.first_step <= step
        return took_earlier_steps

    def _compact(self) -> None:
        most_rows = 4 * sum(stretch.rows for stretch in self.stretches) // _MOST_STRETCHES
        merged = self.stretches[:1]
        for stretch in self.stretches[1:-_NEWEST_KEPT_SINGLE]:
            if merged[-1].rows + stretch.rows <= most_rows:
                merged[-1].absorb(stretch)
            else:
                merged.append(stretch)
        self.stretches = merged + self.stretches[-_NEWEST_KEPT_SINGLE:]


def means_along(stretches: Sequence[Stretch], name: str) -> list[float]:
    """The means of a metric over as many equal parts of the run as a curve has points."""
    total = sum(stretch.counts[name] for stretch in stretches)
    points = min(total, MAX_CURVE_POINTS)
    edges = [total * point // points for point in range(points)]
    sums = [0.0] * points
    counts = [0] * points
    seen = 0
    for stretch in stretches:
        if count := stretch.counts[name]:
            point = bisect.bisect_right(edges, seen) - 1
            sums[point] += stretch.sums[name]
            counts[point] += count
            seen += count
    return [value / count for value, count in zip(sums, counts, strict=True) if count]


def seconds_until(stretches: Sequence[Stretch], step: int) -> float:
    """The steps of one stretch count as equally long."""
    seconds = 0.0
    for stretch in stretches:
        share = (step - stretch.first_step + 1) / (stretch.last_step - stretch.first_step + 1)
        seconds += stretch.sums["stepSeconds"] * min(1, max(0, share))
    return seconds
