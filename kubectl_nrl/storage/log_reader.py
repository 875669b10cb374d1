"""Prints the logs of a run's attempts. It reads by position, so a lost connection neither drops nor repeats a line."""

from dataclasses import dataclass

from kubectl_nrl.cluster.kubectl import Object
from kubectl_nrl.output import terminal
from kubectl_nrl.storage.client import StorageClient, run_directory
from nrl_api.storage.run_directory import log_path
from nrl_operator.transfer.log_index import role_of


@dataclass
class LogReader:
    storage: StorageClient
    attempt: int
    offset: int
    role: str | None
    whole_lines: bool  # Whether a log that breaks off within a line gets a line feed.
    _held: bytes = b""

    def catch_up(self, run: Object, last: int, end: int | None = None) -> None:
        """To the end of attempt `last`'s log, or to the offset `end` in it."""
        while True:
            data = self.storage.read(run, log_path(run_directory(run), self.attempt), self.offset)
            if end is not None and self.attempt >= last:
                data = data[: end - self.offset]
            self.offset += len(data)
            self._take(data)
            if not data and self.attempt < last:
                self.finish()
                self.attempt = self.attempt + 1
                self.offset = 0
            elif len(data) < self.storage.CHUNK and self.attempt >= last:
                return

    def finish(self) -> None:
        held = self._held
        self._held = b""
        self._print(held + b"\n" if held and self.whole_lines else held)

    def _take(self, data: bytes) -> None:
        """Holds back a line until it ends. A progress bar ends none, and is shown each time that it is drawn."""
        data = self._held + data
        cut = max(data.rfind(b"\n") + 1, 0 if self.role else data.rfind(b"\r"))
        self._held = data[cut:]
        self._print(data[:cut])

    def _print(self, data: bytes) -> None:
        if self.role:
            data = b"".join(line + b"\n" for line in data.split(b"\n")[:-1] if role_of(line) == self.role)
        terminal.say(data.decode(errors="replace"), end="")
