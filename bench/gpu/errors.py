"""How a part fails without losing its metrics."""

from typing import Any


class CheckFailedError(Exception):
    """A part has found something wrong, and its metrics are still worth keeping."""

    def __init__(self, problems: list[str], metrics: dict[str, Any]) -> None:
        super().__init__("; ".join(problems))
        self.metrics = metrics
