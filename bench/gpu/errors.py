"""How a part fails without losing its figures."""

from typing import Any


class CheckFailedError(Exception):
    """A part has found something wrong, and its figures are still worth keeping."""

    def __init__(self, problems: list[str], figures: dict[str, Any]) -> None:
        super().__init__("; ".join(problems))
        self.figures = figures
