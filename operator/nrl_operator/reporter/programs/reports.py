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

MOST_METRICS = 32
_LONGEST_NAME = 64
_LARGEST_FIGURE = 1e100
_LINE_BYTES = 2**20
_KEPT_FIRST = ("reward", "loss", "stepSeconds")  # The status makes its curve and its times of these.


class Report(Strict):
    step: int = Field(ge=0, le=10**9)
    total_steps: int | None = Field(default=None, ge=1, le=10**9)
    metrics: dict[str, float] | None = None
    checkpoint: str | None = Field(default=None, min_length=1, max_length=1024)


def parse(line: str) -> tuple[Report, list[str]]:
    """Returns the report, and a sentence for each part that it leaves out. Only a line without a step is refused."""
    try:
        document = json.loads(line, parse_int=lambda digits: int(digits) if len(digits) < 200 else math.inf)
    except (ValueError, RecursionError):
        is_cut = len(line.encode()) >= _LINE_BYTES
        raise UserError(f"it is over {_LINE_BYTES // 2**20} MiB" if is_cut else "it is not JSON") from None
    faults: list[str] = []
    for key in ("step", "totalSteps") if isinstance(document, dict) else ():
        if isinstance(document.get(key), float) and document[key].is_integer():  # As a count from a tensor is written.
            document[key] = int(document[key])
    if isinstance(document, dict) and isinstance(document.get("metrics"), dict):
        document["metrics"], faults = _usable_metrics(document["metrics"])
    try:
        return validate(Report, document), faults
    except UserError as error:
        if not isinstance(document, dict) or not _is_valid({"step": document.get("step")}):
            raise
        kept = {key: value for key, value in document.items() if _is_valid({"step": 0, key: value})}
        return validate(Report, kept), [str(error), *faults]


def _is_valid(document: dict[str, Any]) -> bool:
    try:
        Report.model_validate(document)
    except ValueError:
        return False
    return True


def _usable_metrics(metrics: dict[str, Any]) -> tuple[dict[str, float], list[str]]:
    """A value that is null or not finite, as a loss may be, is no fault of the line."""
    usable = {}
    faults = []
    for name, value in metrics.items():
        if value is None or (type(value) is float and not math.isfinite(value)):
            continue
        if type(value) not in (int, float) or abs(value) > _LARGEST_FIGURE:
            faults.append(f"metrics.{_shown(name)}: must be a number of at most {_LARGEST_FIGURE:g}")
        elif not (0 < len(name) <= _LONGEST_NAME and name.isprintable()):
            faults.append(f"metrics.{_shown(name)}: a name must have 1 to {_LONGEST_NAME} printable characters")
        else:
            usable[name] = value
    if len(usable) > MOST_METRICS:
        names = sorted(usable, key=lambda name: name not in _KEPT_FIRST)
        faults.append(f"metrics: {MOST_METRICS} are kept, and those from {names[MOST_METRICS]} on are not")
        usable = {name: usable[name] for name in names[:MOST_METRICS]}
    return usable, faults


def _shown(name: str) -> str:
    return one_line(name if name.isprintable() else ascii(name), _LONGEST_NAME)


class Lines:
    """Follows a file that grows."""

    def __init__(self) -> None:
        self._offset = 0

    def of(self, file: Path, *, is_closed: bool = False) -> Iterator[str]:
        """The new whole lines. One that is too long comes in pieces. A closed file's last needs no line feed."""
        if not file.exists():
            return
        with file.open("rb") as stream:
            stream.seek(self._offset)
            while line := stream.readline(_LINE_BYTES):
                if not (is_closed or line.endswith(b"\n") or len(line) == _LINE_BYTES):
                    return
                self._offset += len(line)
                yield line.decode("utf-8-sig", errors="replace")
