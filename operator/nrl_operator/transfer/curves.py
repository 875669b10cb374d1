"""A file of metrics as curves that are small enough to send and to draw, however long the run is."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from pydantic import Field

from nrl_api.schema.base import Record
from nrl_api.storage.appendable_file import AppendableFile
from nrl_api.storage.run_directory import Row

MAX_POINTS = 300
MAX_ROWS = 8192  # To parse more would take over a fifth of a second.
_LAST_BYTES = 2**17


class Curve(Record):
    """Each point stands for a stretch of steps, and is at the last of them."""

    first: int
    steps: list[int]
    means: list[float]
    lows: list[float]
    highs: list[float]


class Curves(Record):
    by_name: dict[str, Curve] = Field(default_factory=dict)
    every: int = Field(default=1, description="One line in so many was read, and the last.")
    damaged: int = Field(default=0, description="Those of them that are no row.")


def read(file: Path) -> Curves:
    lines, every = _some(AppendableFile(file).lines())
    series = defaultdict[str, tuple[list[int], list[float]]](lambda: ([], []))
    rows = list(filter(None, map(_row, lines)))
    for row in rows:
        step = int(row.pop("step"))
        for name, value in row.items():
            steps, values = series[name]
            steps.append(step)
            values.append(value)
    by_name = {name: _thinned(*each) for name, each in series.items()}
    return Curves(by_name=by_name, every=every, damaged=len(lines) - len(rows))


def last_row(file: Path) -> Row | None:
    rows = AppendableFile(file)
    size = rows.size()
    start = max(0, size - _LAST_BYTES)
    lines = rows.read(start, size - start).split(b"\n")[:-1]
    return next(filter(None, map(_row, reversed(lines))), None)


def _some(lines: Iterable[bytes]) -> tuple[list[bytes], int]:
    kept: list[bytes] = []
    every = 1
    last = b""
    for number, line in enumerate(line for line in lines if not line.isspace()):
        last = line
        if number % every == 0:
            kept.append(line)
            if len(kept) > MAX_ROWS:
                kept = kept[::2]
                every = 2 * every
    return kept + [last] * bool(kept and kept[-1] is not last), every


def _row(line: bytes) -> Row | None:
    """Only its numbers, and none that is NaN or too large to add up."""
    with suppress(ValueError, RecursionError):
        if isinstance(row := json.loads(line), dict) and type(row.get("step")) is int and 0 <= row["step"] < 2**53:
            return {name: value for name, value in row.items() if type(value) in (int, float) and abs(value) < 1e300}
    return None


def _thinned(steps: list[int], values: list[float]) -> Curve:
    width = math.ceil(len(values) / MAX_POINTS)
    edges = [*range(0, len(values), width), len(values)]
    stretches = [values[start:end] for start, end in pairwise(edges)]
    return Curve(
        first=steps[0],
        steps=[steps[end - 1] for end in edges[1:]],
        means=[math.fsum(each) / len(each) for each in stretches],
        lows=list(map(min, stretches)),
        highs=list(map(max, stretches)),
    )
