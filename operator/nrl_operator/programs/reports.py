"""What a program says of itself: a JSON object on each line of the file `$NRL_PROGRESS`."""

import json
from collections.abc import Iterator
from math import inf
from pathlib import Path
from typing import Annotated

from pydantic import Field, field_validator

from nrl_api.base import Strict
from nrl_api.errors import UserError
from nrl_api.validation import validate

_LINE_BYTES = 2**16
Figure = Annotated[float, Field(ge=-1e100, le=1e100)]
MetricName = Annotated[str, Field(min_length=1, max_length=64)]


class Report(Strict):
    step: int = Field(ge=0, le=10**9)
    total_steps: int | None = Field(default=None, ge=1, le=10**9)
    metrics: dict[MetricName, Figure] | None = Field(default=None, max_length=32)
    checkpoint: str | None = Field(default=None, min_length=1, max_length=1024)

    @field_validator("metrics", mode="before")
    @classmethod
    def _without_gaps(cls, metrics: object) -> object:
        """A loss that is NaN must not hide the step."""
        if not isinstance(metrics, dict):
            return metrics
        return {name: value for name, value in metrics.items() if value not in (None, inf, -inf) and value == value}

    @classmethod
    def parse(cls, line: str) -> "Report":
        try:
            return validate(cls, json.loads(line))
        except (ValueError, RecursionError):
            raise UserError("it is not JSON") from None


class Lines:
    """Follows a file that grows."""

    def __init__(self) -> None:
        self._offset = 0

    def of(self, file: Path) -> Iterator[str]:
        """The new whole lines. One that is too long comes in pieces."""
        if not file.exists():
            return
        with file.open("rb") as stream:
            stream.seek(self._offset)
            while (line := stream.readline(_LINE_BYTES)).endswith(b"\n") or len(line) == _LINE_BYTES:
                self._offset += len(line)
                yield line.decode(errors="replace")
