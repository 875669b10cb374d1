"""What a reward function or a workflow returns: a number, or a dict with one under `score`."""

import numbers
import re
from collections.abc import Mapping
from typing import Any

SCORE = "score"
MAX_MAGNITUDE = 1e30  # Of a reward or a metric, so that their sums fit in float32 and their squares in float64.


def numeric_metrics(values: Mapping[Any, Any]) -> dict[str, float]:
    """Returns the values that are finite numbers and not too large, under names that a metric may have."""
    import numpy

    return {
        _metric_name(key): float(value)
        for key, value in values.items()
        if isinstance(value, numbers.Real | numpy.bool_) and abs(float(value)) <= MAX_MAGNITUDE
    }


def _metric_name(key: object) -> str:
    return re.sub(r"[^-\w.]", "_", str(key), flags=re.ASCII)[:63]
