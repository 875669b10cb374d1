"""A table of results that needs no library."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kubectl_nrl.output import terminal
from nrl_api.errors import suggestion

Row = dict[str, Any]
_ROWS_SHOWN = 10


@dataclass(frozen=True, repr=False)
class Table:
    """Rows with named columns. `table["reward"]` is a column, and iterating gives the rows."""

    rows: Sequence[Row]

    @property
    def columns(self) -> list[str]:
        """The names that any row has, in the order in which they first appear."""
        return list(dict.fromkeys(name for row in self.rows for name in row))

    def __getitem__(self, column: str) -> list[Any]:
        """Returns a column, with None for each row that lacks it."""
        if self.rows and not any(column in row for row in self.rows):
            raise KeyError(f"there is no column {column}; {suggestion(column, self.columns)}")
        return [row.get(column) for row in self.rows]

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        columns = self.columns
        last_rows = [[row.get(column) for column in columns] for row in self.rows[-_ROWS_SHOWN:]]
        heading = f"{len(self)} rows" + (
            f", of which these are the last {_ROWS_SHOWN}" if len(self) > _ROWS_SHOWN else ""
        )
        return f"{heading}\n{terminal.table([columns, *last_rows])}" if self.rows else heading

    def to_pandas(self) -> Any:
        """Returns a `DataFrame`. pandas is not among nrl's own dependencies."""
        import pandas

        return pandas.DataFrame(list(self.rows), columns=self.columns)
