"""The rows of a data set, wherever they came from, and their fingerprint."""

import base64
import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nrl_trainer.data.values import without_nulls

Row = dict[str, Any]


@dataclass(frozen=True)
class Table:
    """The rows of one data set, with what is known of their origin."""

    rows: Sequence[Row]  # They hold JSON's values and bytes. A row may lack some of the columns.
    columns: list[str]
    locate: Callable[[int], str]  # Gives the file and the line of a row, for messages.
    folder_of: Callable[[int], Path | None]  # Gives the folder from which the relative paths in a row start.
    fingerprint: str  # It is the same for the same rows in any format, encoding or place.
    cache_key: str  # It changes with any byte of the files, so what is derived from the rows can be cached under it.
    disk_bytes: int = 0  # How much reading the data set has written to disk.

    @classmethod
    def of(cls, rows: Sequence[Row], name: str) -> "Table":
        """Returns a table of rows that are in memory already."""
        return cls(
            rows=rows,
            columns=list(dict.fromkeys(column for row in rows for column in row)),
            locate=lambda index: f"{name}, row {index + 1}",
            folder_of=lambda _: None,
            fingerprint=fingerprint(rows),
            cache_key=hashlib.sha256(repr(rows).encode()).hexdigest(),
        )


def column_key(column: str) -> str:
    """Returns the form of a column's name that all its spellings share."""
    return column.strip().lower()


def is_number(value: object) -> bool:
    """Whether the value is an integer or a float. A boolean is neither."""
    return type(value) is int or isinstance(value, float)


def fingerprint(rows: Iterable[Row]) -> str:
    """Returns the digest of the rows. Checkpoints hold it, so a run refuses to resume if its definition changes."""
    digest = hashlib.sha256()
    for row in rows:
        digest.update(canonical_bytes(row))
    return digest.hexdigest()


def canonical_bytes(row: Row) -> bytes:
    """Encodes only what every format can say of a row: CSV has no numbers or nulls, and Parquet no missing keys."""
    cells = {
        column_key(column): repr(value) if is_number(value) else value
        for column, value in row.items()
        if value is not None and value != ""
    }
    encoded = _CANONICAL_JSON.encode(cells)
    if ":null" in encoded:
        encoded = _CANONICAL_JSON.encode(without_nulls(cells))
    return encoded.encode()


def _digest_of_bytes(value: bytes) -> Row:
    return {"sha256": base64.b64encode(hashlib.sha256(value).digest()).decode()}


_CANONICAL_JSON = json.JSONEncoder(
    sort_keys=True, separators=(",", ":"), check_circular=False, default=_digest_of_bytes
)
