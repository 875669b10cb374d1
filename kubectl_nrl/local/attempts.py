"""Records each attempt of a local run in its run directory, since such a run has no status."""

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
    """How to reach a local attempt while it runs, and later how it ended. It is stored beside the attempt's log."""

    format_version: int = FORMAT_VERSION
    number: int
    started_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    pid: int = Field(default_factory=os.getpid, gt=0, lt=2**31, description="The process id of the launch.")
    channel: str
    manifest_folder: str | None = Field(default=None, description="The folder that the run's paths start from.")
    manifest_file: str | None = None
    ended_at: datetime | None = None
    summary: AttemptSummary = Field(default_factory=AttemptSummary, description="The summary as it was at the end.")

    def save(self, directory: RunDirectory) -> None:
        file = directory.log(self.number).with_suffix(".json")
        with suppress(OSError):  # On a full disk, the trainer's own error says more.
            directory.write_beside_log(file, self.model_dump_json(by_alias=True).encode())

    def end(self, summary: AttemptSummary) -> "LocalAttempt":
        """Returns a copy that has ended now."""
        return self.model_copy(update={"ended_at": datetime.now(UTC), "summary": summary})

    def live_channel(self) -> Channel | None:
        """Returns its channel, or None if it has ended, was killed, or runs on another machine or for another user."""
        if self.ended_at or not os.path.isdir(self.channel):  # noqa: PTH112 - this never raises
            return None
        try:
            os.kill(self.pid, 0)
        except OSError:
            return None
        return Channel(Path(self.channel), self.number)


def read_all(directory: RunDirectory) -> dict[int, LocalAttempt]:
    """Returns the run's attempts by their numbers. A damaged record is skipped."""
    logs = directory.log(1).parent
    attempts = {}
    for name in fs.names(logs):
        if re.fullmatch(r"attempt-\d+\.json", name):
            with suppress(OSError, ValidationError):
                attempt = LocalAttempt.model_validate_json(fs.read(logs / name))
                attempts[attempt.number] = attempt
    return attempts
