"""The attempts that have run on this head, each with its channel and its log."""

import re
import threading
from pathlib import Path
from typing import BinaryIO

from nrl_api.channel import Channel
from nrl_api.events import Summary
from nrl_api.run_directory import RunDirectory
from nrl_operator.manifests.pods import job_id
from nrl_operator.reporter.log_copy import LogCopy


class Attempts:
    def __init__(self, channels: Path, ray: Path, directory: RunDirectory, echo: BinaryIO) -> None:
        self._folder, self._ray, self._directory, self._echo = channels, ray, directory, echo
        self._channels: dict[int, Channel] = {}
        self._logs: dict[int, LogCopy] = {}
        self._copying = threading.Lock()
        self._told = 0  # The newest attempt whose ending the operator has fetched.

    def channel(self, number: int) -> Channel:
        return self._channels.setdefault(number, Channel(self._folder, number))

    def newest(self) -> Summary:
        return self.channel(max(self._logs, default=0)).summary()

    def copy_logs(self, *, now: bool = False) -> None:
        with self._copying:
            # Ray starts a new session when its container restarts.
            for source in self._ray.glob(f"session_[0-9]*/logs/job-driver-{job_id('*')}.log"):
                if (found := re.search(r"(\d+)\.log$", source.name)) and (number := int(found[1])) not in self._logs:
                    self._logs = self._logs | {number: LogCopy(source, self._directory.log(number), self._echo)}
            for _, log in sorted(self._logs.items()):
                log.catch_up(now=now)

    def tell(self, number: int, summary: Summary) -> Summary:
        """Completes a summary that goes to the operator."""
        if summary.ended:
            self._told = max(self._told, number)
        tail = self._logs[number].tail() if number in self._logs else []
        return summary.model_copy(update={"tail": tail, "silent_seconds": self.channel(number).silent_seconds()})

    def has_unread_ending(self) -> bool:
        return max(self._logs, default=0) > self._told and bool(self.newest().ended)
