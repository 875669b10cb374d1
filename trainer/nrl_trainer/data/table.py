"""The rows of a data set, wherever they came from."""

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
    rows: Sequence[Row]  # Of JSON's values and bytes. A row may lack some of the columns.
    columns: list[str]
    locate: Callable[[int], str]  # Where the user finds a row.
    folder_of: Callable[[int], Path | None]  # Where the relative paths in a row start.
    fingerprint: str  # The same for the same rows in any format, encoding or place.
    quick_key: str  # Changes with any byte of the files, so what is derived from the rows can be cached under it.
    disk_bytes: int = 0  # What reading it has written to disk.

    @classmethod
    def of(cls, rows: Sequence[Row], name: str) -> "Table":
        """Of rows that are in memory already."""
        columns = list(dict.fromkeys(column for row in rows for column in row))
        key = hashlib.sha256(repr(rows).encode()).hexdigest()
        return cls(rows, columns, lambda index: f"{name}, row {index + 1}", lambda _: None, fingerprint(rows), key)


def column_key(column: str) -> str:
    """What is the same for all spellings of a column's name."""
    return column.strip().lower()


def is_number(value: object) -> bool:
    return type(value) is int or isinstance(value, float)


def fingerprint(rows: Iterable[Row]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(canonical_bytes(row))
    return digest.hexdigest()


def canonical_bytes(row: Row) -> bytes:
    """What every format can say of a row: CSV has no numbers or nulls, and Parquet no missing keys."""
    cells = {
        column_key(column): repr(value) if is_number(value) else value
        for column, value in row.items()
        if value is not None and value != ""
    }
    written = _encode(cells)
    return (_encode(without_nulls(cells)) if ":null" in written else written).encode()


def _digest_of_bytes(value: bytes) -> Row:
    return {"sha256": base64.b64encode(hashlib.sha256(value).digest()).decode()}


_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False, default=_digest_of_bytes).encode
