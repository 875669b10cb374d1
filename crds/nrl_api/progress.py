"""From the metrics of the steps so far to what the status says of them."""

import statistics
from collections.abc import Mapping, Sequence
from itertools import pairwise

from nrl_api.status import MAX_CURVE_POINTS, Progress


def progress_of(step: int, total: int | None, rows: Sequence[Mapping[str, float]], trained_seconds: float) -> Progress:
    paces = [row["stepSeconds"] for row in rows[-10:] if "stepSeconds" in row]
    return Progress(
        step=step,
        total_steps=total,
        metrics={name: _rounded(value) for row in rows[-1:] for name, value in row.items() if name != "step"},
        curve=curve([row["reward"] for row in rows if "reward" in row]),
        seconds_left=round(statistics.fmean(paces) * max(0, total - step)) if paces and total else None,
        trained_seconds=round(trained_seconds),
    )


def curve(values: Sequence[float]) -> list[float]:
    points = min(len(values), MAX_CURVE_POINTS)
    edges = [len(values) * point // points for point in range(points + 1)] if points else []
    return [_rounded(statistics.fmean(values[start:end])) for start, end in pairwise(edges)]


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
