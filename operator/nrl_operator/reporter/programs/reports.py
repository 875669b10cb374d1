"""What a program says of itself: a JSON object on each line of the file `$NRL_PROGRESS`."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import Field

from nrl_api.errors import UserError, one_line
from nrl_api.schema.base import Strict
from nrl_api.schema.validation import validate

_MAX_METRICS = 32
_MAX_NAME_LENGTH = 64
_MAX_VALUE = 1e100
_MAX_LINE_BYTES = 2**20
_KEPT_FIRST = ("reward", "loss", "stepSeconds")  # The status makes its curve and its times of these.


class ProgressReport(Strict):
    """One line of `$NRL_PROGRESS`."""

    step: int = Field(ge=0, le=10**9)
    total_steps: int | None = Field(default=None, ge=1, le=10**9)
    metrics: dict[str, float] | None = None
    checkpoint: str | None = Field(default=None, min_length=1, max_length=1024)


def parse(line: str) -> tuple[ProgressReport, list[str]]:
    """Returns the report, and a sentence for each part that it leaves out. Only a line without a step is refused."""
    try:
        document = json.loads(line, parse_int=lambda digits: int(digits) if len(digits) < 200 else math.inf)
    except (ValueError, RecursionError):
        is_truncated = len(line.encode()) >= _MAX_LINE_BYTES
        raise UserError(f"it is over {_MAX_LINE_BYTES // 2**20} MiB" if is_truncated else "it is not JSON") from None
    problems: list[str] = []
    if isinstance(document, dict):
        for key in ("step", "totalSteps"):
            # A count that comes from a tensor is written as 7.0.
            if isinstance(document.get(key), float) and document[key].is_integer():
                document[key] = int(document[key])
        if isinstance(document.get("metrics"), dict):
            document["metrics"], problems = _usable_metrics(document["metrics"])
    try:
        return validate(ProgressReport, document), problems
    except UserError as error:
        if not isinstance(document, dict) or not _is_valid({"step": document.get("step")}):
            raise
        valid_fields = {key: value for key, value in document.items() if _is_valid({"step": 0, key: value})}
        return validate(ProgressReport, valid_fields), [str(error), *problems]


def _is_valid(document: dict[str, Any]) -> bool:
    try:
        ProgressReport.model_validate(document)
    except ValueError:
        return False
    return True


def _usable_metrics(metrics: dict[str, Any]) -> tuple[dict[str, float], list[str]]:
    """Returns the metrics to keep, and a sentence for each that is wrong.

    A value that is null or not finite, as a loss may be, is dropped without one.
    """
    usable = {}
    problems = []
    for name, value in metrics.items():
        if value is None or (type(value) is float and not math.isfinite(value)):
            continue
        if type(value) not in (int, float) or abs(value) > _MAX_VALUE:
            problems.append(f"metrics.{_printable(name)}: must be a number of at most {_MAX_VALUE:g}")
        elif not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()):
            problems.append(
                f"metrics.{_printable(name)}: a name must have 1 to {_MAX_NAME_LENGTH} printable characters"
            )
        else:
            usable[name] = value
    if len(usable) > _MAX_METRICS:
        names = sorted(usable, key=lambda name: name not in _KEPT_FIRST)
        problems.append(f"metrics: {_MAX_METRICS} are kept, and those from {names[_MAX_METRICS]} on are not")
        usable = {name: usable[name] for name in names[:_MAX_METRICS]}
    return usable, problems


def _printable(name: str) -> str:
    return one_line(name if name.isprintable() else ascii(name), _MAX_NAME_LENGTH)


class LineFollower:
    """Follows a file that grows."""

    def __init__(self) -> None:
        self._offset = 0

    def new_lines(self, file: Path, *, is_closed: bool = False) -> Iterator[str]:
        """Yields the new complete lines. A very long one comes in parts. A closed file's last needs no line feed."""
        if not file.exists():
            return
        with file.open("rb") as stream:
            stream.seek(self._offset)
            while line := stream.readline(_MAX_LINE_BYTES):
                if not (is_closed or line.endswith(b"\n") or len(line) == _MAX_LINE_BYTES):
                    return
                self._offset += len(line)
                yield line.decode("utf-8-sig", errors="replace")
