"""A file of metrics as curves that are small enough to send and to draw, however long the run is."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from pydantic import Field

from nrl_api.schema.base import Record
from nrl_api.storage.appendable_file import AppendableFile
from nrl_api.storage.run_directory import Row
from nrl_operator.transfer.file_tail import read_tail

MAX_POINTS = 300
MAX_ROWS = 8192  # To parse more would take over a fifth of a second.
_LAST_ROW_BYTES = 2**17


class Curve(Record):
    """One metric over a run. Each point stands for a range of steps, and is at the last of them."""

    first: int  # The first step.
    steps: list[int]
    means: list[float]
    lows: list[float]
    highs: list[float]


class Curves(Record):
    """All metrics of one file."""

    by_name: dict[str, Curve] = Field(default_factory=dict)
    every: int = Field(default=1, description="One line in so many was read, and the last.")
    damaged: int = Field(default=0, description="The lines among those that are not valid rows.")


def read(file: Path) -> Curves:
    """Returns the curves of a file such as `metrics.jsonl`. A missing file has none."""
    lines, stride = _sample_lines(AppendableFile(file).lines())
    rows = [row for line in lines if (row := _parse_row(line))]
    steps = defaultdict[str, list[int]](list)
    values = defaultdict[str, list[float]](list)
    for row in rows:
        step = int(row.pop("step"))
        for name, value in row.items():
            steps[name].append(step)
            values[name].append(value)
    by_name = {name: _downsample(steps[name], values[name]) for name in steps}
    return Curves(by_name=by_name, every=stride, damaged=len(lines) - len(rows))


def last_row(file: Path) -> Row | None:
    """Returns the file's last valid row, without reading all of it."""
    finished_lines = read_tail(file, _LAST_ROW_BYTES).data.split(b"\n")[:-1]
    for line in reversed(finished_lines):
        if row := _parse_row(line):
            return row
    return None


def _sample_lines(lines: Iterable[bytes]) -> tuple[list[bytes], int]:
    """Returns evenly spaced lines and the last one, about `MAX_ROWS` at most, with the stride between them."""
    sampled: list[bytes] = []
    stride = 1
    last_line = b""
    for number, line in enumerate(line for line in lines if not line.isspace()):
        last_line = line
        if number % stride == 0:
            sampled.append(line)
            if len(sampled) > MAX_ROWS:
                sampled = sampled[::2]
                stride *= 2
    if sampled and sampled[-1] is not last_line:
        sampled.append(last_line)
    return sampled, stride


def _parse_row(line: bytes) -> Row | None:
    """Returns the line's numbers, except any that is NaN or too large to add up. None if it has no valid step."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(row, dict) or type(row.get("step")) is not int or not 0 <= row["step"] < 2**53:
        return None
    return {name: value for name, value in row.items() if type(value) in (int, float) and abs(value) < 1e300}


def _downsample(steps: list[int], values: list[float]) -> Curve:
    width = math.ceil(len(values) / MAX_POINTS)
    edges = [*range(0, len(values), width), len(values)]
    buckets = [values[start:end] for start, end in pairwise(edges)]
    return Curve(
        first=steps[0],
        steps=[steps[end - 1] for end in edges[1:]],
        means=[math.fsum(bucket) / len(bucket) for bucket in buckets],
        lows=[min(bucket) for bucket in buckets],
        highs=[max(bucket) for bucket in buckets],
    )
