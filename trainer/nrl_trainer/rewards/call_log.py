"""TRL's `log_metric` and `log_extra`, which a reward function may take as arguments."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, SupportsFloat

from pydantic_core import to_jsonable_python

from nrl_trainer.rewards.results import numeric_metrics


class CallLog:
    """Collects what a reward function logs during one call."""

    def __init__(self) -> None:
        self._values: dict[str, list[float]] = defaultdict(list)
        self.columns: dict[str, list[Any]] = defaultdict(list)  # With a value for each completion of the call.

    def log_metric(self, name: str, value: SupportsFloat) -> None:
        self._values[name].append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.columns[str(column)] += map(_as_json, values)

    @property
    def metrics(self) -> dict[str, float]:
        """The mean of what was logged under each name."""
        return numeric_metrics({name: sum(values) / len(values) for name, values in self._values.items()})


def _as_json(value: Any) -> Any:
    """Converts a value to JSON's types. Arrays and tensors become lists or numbers, and any other object its text."""

    def fallback(unknown: Any) -> Any:
        return unknown.tolist() if hasattr(unknown, "tolist") else str(unknown)

    return to_jsonable_python(value, bytes_mode="base64", fallback=fallback)
