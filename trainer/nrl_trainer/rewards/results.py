"""What a reward function or a workflow returns: a number, or a dict with one under `score`."""

import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

SCORE = "score"


def curves_of(values: Mapping[Any, Any]) -> dict[str, float]:
    """The finite numbers among them, under names that a curve may have."""
    import numpy

    return {
        re.sub(r"[^-\w.]", "_", str(key), flags=re.ASCII)[:63]: float(value)
        for key, value in values.items()
        if isinstance(value, numbers.Real | numpy.bool_) and math.isfinite(value)
    }
