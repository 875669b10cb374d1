"""What `launch --local` notes of each attempt, in place of a status: how to reach it, and later how it ended."""

import os
import re
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from pydantic import Field, ValidationError

from nrl_api.protocol.channel import Channel
from nrl_api.protocol.events import AttemptSummary
from nrl_api.schema.base import Record
from nrl_api.storage import fs
from nrl_api.storage.records import FORMAT_VERSION
from nrl_api.storage.run_directory import RunDirectory


class LocalAttempt(Record):
    format_version: int = FORMAT_VERSION
    number: int
    started_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    pid: int = Field(default_factory=os.getpid, gt=0, lt=2**31, description="Of the launch.")
    channel: str
    ended_at: datetime | None = None
    summary: AttemptSummary = Field(default_factory=AttemptSummary, description="As it was at the end.")

    def save(self, directory: RunDirectory) -> None:
        file = directory.log(self.number).with_suffix(".json")
        with suppress(OSError):  # On a full disk, the trainer's own error says more.
            directory.write_beside_log(file, self.model_dump_json(by_alias=True).encode())

    def end(self, summary: AttemptSummary) -> "LocalAttempt":
        return self.model_copy(update={"ended_at": datetime.now(UTC), "summary": summary})

    def live_channel(self) -> Channel | None:
        """None once it has ended, was killed, or if it runs on another machine or for another user."""
        if self.ended_at or not os.path.isdir(self.channel):  # noqa: PTH112 - this never raises
            return None
        try:
            os.kill(self.pid, 0)
        except OSError:
            return None
        return Channel(Path(self.channel), self.number)


def read_all(directory: RunDirectory) -> dict[int, LocalAttempt]:
    """By their numbers. A damaged note is none."""
    found = []
    for name in fs.names(logs := directory.log(1).parent):
        if re.fullmatch(r"attempt-\d+\.json", name):
            with suppress(OSError, ValidationError):
                found.append(LocalAttempt.model_validate_json(fs.read(logs / name)))
    return {each.number: each for each in found}
