"""What the status needs of a program's steps, in memory that does not grow with their number."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from nrl_api.status import MAX_CURVE_POINTS
from nrl_api.storage.run_directory import Row

_SUMMED_METRICS = ("reward", "loss", "stepSeconds")
_MAX_BUCKETS = 1024
_NEWEST_KEPT_SINGLE = 32  # They give the time left, and are those that a program reports again.


@dataclass(slots=True)
class StepBucket:
    """The sums of consecutive lines of `metrics.jsonl`. In a run of up to a thousand steps, each is one line."""

    size: int  # In bytes.
    rows: int
    first_step: int
    last_step: int
    sums: dict[str, float]
    counts: dict[str, int]

    @classmethod
    def of(cls, row: Row, size: int) -> "StepBucket":
        """Returns the bucket of a single line, which has `size` bytes."""
        sums = {name: row.get(name, 0.0) for name in _SUMMED_METRICS}
        counts = {name: int(name in row) for name in _SUMMED_METRICS}
        step = int(row["step"])
        return cls(size=size, rows=1, first_step=step, last_step=step, sums=sums, counts=counts)

    def absorb(self, later: "StepBucket") -> None:
        self.size += later.size
        self.rows += later.rows
        self.last_step = later.last_step
        for name in _SUMMED_METRICS:
            self.sums[name] += later.sums[name]
            self.counts[name] += later.counts[name]

    def means(self) -> Row:
        return {name: self.sums[name] / count for name, count in self.counts.items() if count}


class StepHistory:
    """The lines of `metrics.jsonl`, in buckets. Older ones are merged as the run grows."""

    def __init__(self) -> None:
        self.buckets: list[StepBucket] = []
        self.size = 0  # Of all their lines.

    def add(self, row: Row, size: int) -> None:
        self.buckets.append(StepBucket.of(row, size))
        self.size += size
        if len(self.buckets) > _MAX_BUCKETS:
            self._compact()

    def drop_after(self, step: int) -> bool:
        """Drops the steps after that one.

        Returns whether their bucket took earlier steps along, which the caller must then read again from `size` on.
        """
        took_earlier_steps = False
        while self.buckets and self.buckets[-1].last_step > step:
            dropped = self.buckets.pop()
            self.size -= dropped.size
            took_earlier_steps = dropped.first_step <= step
        return took_earlier_steps

    def _compact(self) -> None:
        max_rows = 4 * sum(bucket.rows for bucket in self.buckets) // _MAX_BUCKETS
        merged = self.buckets[:1]
        for bucket in self.buckets[1:-_NEWEST_KEPT_SINGLE]:
            if merged[-1].rows + bucket.rows <= max_rows:
                merged[-1].absorb(bucket)
            else:
                merged.append(bucket)
        self.buckets = merged + self.buckets[-_NEWEST_KEPT_SINGLE:]


def curve_means(buckets: Sequence[StepBucket], name: str) -> list[float]:
    """Returns the means of a metric over as many equal parts of the run as a curve has points."""
    total = sum(bucket.counts[name] for bucket in buckets)
    points = min(total, MAX_CURVE_POINTS)
    edges = [total * point // points for point in range(points)]
    sums = [0.0] * points
    counts = [0] * points
    counted = 0
    for bucket in buckets:
        if count := bucket.counts[name]:
            point = bisect.bisect_right(edges, counted) - 1
            sums[point] += bucket.sums[name]
            counts[point] += count
            counted += count
    return [value / count for value, count in zip(sums, counts, strict=True) if count]


def seconds_until(buckets: Sequence[StepBucket], step: int) -> float:
    """Returns the time of all steps up to that one. The steps of one bucket count as equally long."""
    seconds = 0.0
    for bucket in buckets:
        share = (step - bucket.first_step + 1) / (bucket.last_step - bucket.first_step + 1)
        seconds += bucket.sums["stepSeconds"] * min(1, max(0, share))
    return seconds
