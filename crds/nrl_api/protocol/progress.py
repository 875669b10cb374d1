"""Condenses the metrics of the steps so far into what the status says of them."""

import math
import statistics
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, TypeVar

from nrl_api.status import MAX_CURVE_POINTS, MAX_EVALUATIONS, BestEvaluation, Evaluated, Progress

if TYPE_CHECKING:  # A reader of events need not load the spec.
    from nrl_api.spec.recovery import Best

_Item = TypeVar("_Item")


def progress_of(step: int, total: int | None, rows: Sequence[Mapping[str, float]], trained_seconds: float) -> Progress:
    """Returns the progress after `step`, from the rows of `metrics.jsonl`."""
    step_seconds = [row["stepSeconds"] for row in rows[-10:] if "stepSeconds" in row]
    # So the curve is of the loss during a warm-up, and of the reward from the switch on.
    curve_metric = "reward" if not rows or any("reward" in row for row in rows) else "loss"
    values = [row[curve_metric] for row in rows if math.isfinite(row.get(curve_metric, math.nan))]
    return Progress(
        step=step,
        total_steps=total,
        metrics=_status_metrics(rows[-1]) if rows else {},
        curve=curve(values),
        curve_of="loss" if values and curve_metric == "loss" else None,
        seconds_left=round(statistics.fmean(step_seconds) * max(0, total - step)) if step_seconds and total else None,
        trained_seconds=round(trained_seconds),
    )


def evaluations_of(rows: Sequence[Mapping[str, float]]) -> list[Evaluated]:
    """Returns the evaluations that the status keeps, from the rows of `evaluations.jsonl`."""
    return [Evaluated(step=int(row["step"]), metrics=_status_metrics(row)) for row in first_and_latest(rows)]


def best_evaluation(rows: Sequence[Mapping[str, float]], by: "Best | None") -> BestEvaluation | None:
    """Returns the best of the rows of `evaluations.jsonl`, and of equals the newest. None if none has the metric."""
    if not by:
        return None
    measured = (row for row in reversed(rows) if math.isfinite(row.get(by.metric, math.nan)))
    best = max(measured, key=lambda row: by.sign * row[by.metric], default=None)
    return BestEvaluation(step=int(best["step"]), metric=by.metric, value=_rounded(best[by.metric])) if best else None


def step_phases(metrics: Mapping[str, _Item]) -> dict[str, _Item]:
    """Returns the metrics that time a phase of a step, by phase: `learnSeconds` becomes `learn`.

    `stepSeconds` is their total, and a name with a slash, such as `reward/waitSeconds`, times no phase.
    """
    return {
        name.removesuffix("Seconds"): value
        for name, value in metrics.items()
        if name.endswith("Seconds") and name != "stepSeconds" and "/" not in name
    }


def first_and_latest(evaluations: Sequence[_Item]) -> list[_Item]:
    """Returns as many evaluations as the status holds: the first, which is the baseline, and the latest."""
    return [*evaluations[:1], *evaluations[1:][1 - MAX_EVALUATIONS :]]


def curve(values: Sequence[float]) -> list[float]:
    """Reduces the values to at most `MAX_CURVE_POINTS`, each the mean of an equal range."""
    points = min(len(values), MAX_CURVE_POINTS)
    edges = [len(values) * point // points for point in range(points + 1)] if points else []
    return [_rounded(statistics.fmean(values[start:end])) for start, end in pairwise(edges)]


def _status_metrics(row: Mapping[str, float]) -> dict[str, float]:
    return {name: _rounded(value) for name, value in row.items() if name != "step" and math.isfinite(value)}


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
