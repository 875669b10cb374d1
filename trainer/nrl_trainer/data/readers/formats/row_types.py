"""What the readers give: rows with their locations, and marks on values that the store has yet to normalize."""

from typing import Any

from nrl_trainer.data.table import Row

# A row with the line on which it begins. Where a format has no lines, that is the row's number, negated.
NumberedRow = tuple[int, Row]


class ArrowRow(dict[str, Any]):
    """A row of Parquet or Arrow, with the Arrow type of each column."""

    def __init__(self, values: Row, types: dict[str, Any]) -> None:
        super().__init__(values)
        self.types = types


class SpacedRow(dict[str, Any]):
    """A row of CSV whose cells still begin with the space that was typed after each separator."""


class SpelledFloat(float):
    """A number of JSON such as 1.50, which keeps its spelling in case its column turns out to be text."""

    spelling: str


def format_location(label: str, line: int) -> str:
    """Returns where a user finds a `NumberedRow` of the file with this label."""
    return f"{label}:{line}" if line > 0 else f"{label}, row {-line}"
