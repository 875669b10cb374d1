"""Finds completions in a run's `rollouts/` with DuckDB, within the little memory of a reader pod.

The first query orders the rows by their numbers alone, and only the chosen rows' texts are then read.
"""

import glob
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from nrl_api.errors import UserError, one_line
from nrl_api.schema.base import Json, Record
from nrl_api.storage import fs, rollouts
from nrl_api.storage.rollouts import RolloutFile, Split

MAX_ROWS = 10_000
_MAX_CHARACTERS = 2**24  # In all rows of a response.
_ROWS_AT_ONCE = 100
_MAX_THREADS = 4
_TRIES = 3  # The run replaces its newest file, perhaps in the middle of a search.
_SETTINGS = {
    "memory_limit": "256MB",
    "temp_directory": "",
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
}
_WITHIN_A_STEP = "source, group_index, completion_index"
_ORDERS = {
    "newest": f"step DESC, {_WITHIN_A_STEP}",
    "best": f"reward DESC NULLS LAST, step DESC, {_WITHIN_A_STEP}",
    "worst": f"reward ASC NULLS LAST, step DESC, {_WITHIN_A_STEP}",
}
Order = Literal["newest", "best", "worst"]


class RolloutFilter(Record):
    """Which completions to find. A field that is None matches all."""

    split: Split | None = None
    step: int | None = Field(default=None, ge=0, lt=2**63)
    source: str | None = None
    row_id: int | None = Field(default=None, ge=0, lt=2**63)
    text: str | None = Field(default=None, description="It must be in the prompt, the completion or the messages.")
    order: Order = "newest"
    limit: int = Field(default=10, ge=1, le=MAX_ROWS)


class FoundRollouts(Record):
    """The first rows that match, with `parts`, `messages` and `extra` as objects."""

    rows: list[Json] = Field(default_factory=list)
    has_more: bool = False
    steps: tuple[int, int] | None = Field(default=None, description="If none match, the first and last stored step.")
    sources: list[str] = Field(default_factory=list, description="If none match, the sources that have rows.")


def search(folder: Path, wanted: RolloutFilter) -> FoundRollouts:
    try:
        import duckdb
    except ImportError:
        raise UserError("searching completions on this machine needs DuckDB; run pip install duckdb") from None
    failure: Exception | None = None
    for _ in range(_TRIES):
        files = rollouts.list_files(folder)[::-1]  # Once it has enough of the newest rows, DuckDB skips older ones.
        if not files:
            return FoundRollouts()
        settings: dict[str, Any] = _SETTINGS | {"threads": min(_MAX_THREADS, os.cpu_count() or 1)}
        try:
            with closing(duckdb.connect(config=settings)) as connection:
                return _search(connection, _locations(connection, files), wanted)
        except duckdb.Error as error:
            failure = error
    raise UserError(one_line(f"cannot search {folder}: {failure}", 500))


def _locations(connection: Any, files: Sequence[RolloutFile]) -> list[str]:
    """Returns the names by which DuckDB finds the files."""
    if fs.on_disk(files[0].path):
        return [glob.escape(str(file.path.absolute())) for file in files]
    from nrl_operator.transfer.stored_ranges import StoredRanges

    connection.register_filesystem(StoredRanges(files))
    return [StoredRanges.location_of(file) for file in files]


def _search(connection: Any, locations: list[str], wanted: RolloutFilter) -> FoundRollouts:
    conditions, values = _conditions(wanted)
    table = "read_parquet($files, hive_partitioning = false)"
    keys = connection.execute(
        f"SELECT file_index, file_row_number FROM {table} WHERE {conditions} "
        f"ORDER BY {_ORDERS[wanted.order]} LIMIT {wanted.limit + 1}",
        values | {"files": locations},
    ).fetchall()
    if not keys:
        summary = f"SELECT min(step), max(step), list(DISTINCT source) FROM {table}"
        first, last, sources = connection.execute(summary, {"files": locations}).fetchone()
        return FoundRollouts(steps=(first, last), sources=sorted(sources))
    rows: list[Json] = []
    characters = 0
    for row in _read_rows(connection, locations, keys[: wanted.limit]):
        characters += sum(len(value) for value in row.values() if isinstance(value, str))
        if rows and characters > _MAX_CHARACTERS:
            break
        rows.append(row | {name: json.loads(row[name] or "null") for name in ("messages", "extra")})
    return FoundRollouts(rows=rows, has_more=len(rows) < len(keys))


def _conditions(wanted: RolloutFilter) -> tuple[str, dict[str, object]]:
    """Returns the SQL, and the values of its parameters."""
    columns = {"split": wanted.split, "step": wanted.step, "source": wanted.source, "row_id": wanted.row_id}
    values: dict[str, object] = {name: value for name, value in columns.items() if value is not None}
    conditions = [f"{name} = ${name}" for name in values]
    if wanted.text:
        values |= {"text": wanted.text, "as_json": json.dumps(wanted.text, ensure_ascii=False)[1:-1]}
        conditions.append("(contains(completion, $text) OR contains(prompt, $text) OR contains(messages, $as_json))")
    return " AND ".join(conditions) or "true", values


def _read_rows(connection: Any, locations: list[str], keys: list[tuple[int, int]]) -> Iterator[dict[str, Any]]:
    """Yields the rows in order. Each key is the index of a file, and that of a row in it."""
    query = (
        "SELECT file_row_number, * FROM read_parquet($file, hive_partitioning = false) WHERE file_row_number IN ({})"
    )
    for start in range(0, len(keys), _ROWS_AT_ONCE):
        chunk = keys[start : start + _ROWS_AT_ONCE]
        rows = {}
        for file_index, file_keys in groupby(sorted(chunk), lambda key: key[0]):
            numbers = ", ".join(str(number) for _, number in file_keys)
            result = connection.execute(query.format(numbers), {"file": locations[file_index]})
            names = [column[0] for column in result.description[1:]]
            for number, *values in result.fetchall():
                rows[file_index, number] = dict(zip(names, values, strict=True))
        yield from (rows[key] for key in chunk if key in rows)
