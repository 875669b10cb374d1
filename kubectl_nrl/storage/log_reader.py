"""Prints the logs of a run's attempts. It reads by position, so a lost connection neither drops nor repeats a line."""

from dataclasses import dataclass

from kubectl_nrl.cluster.kubectl import Object
from kubectl_nrl.output import terminal
from kubectl_nrl.storage.client import StorageClient, run_directory
from nrl_api.storage.run_directory import log_path
from nrl_operator.transfer.log_index import role_of


@dataclass
class LogReader:
    """A position in a run's logs, from which it prints on."""

    storage: StorageClient
    attempt: int
    offset: int  # In that attempt's log.
    role: str | None  # If set, only this role's lines are printed.
    complete_lines: bool  # Whether a log that breaks off within a line gets a line feed.
    _partial_line: bytes = b""

    def catch_up(self, run: Object, last_attempt: int, end_offset: int | None = None) -> None:
        """Prints up to the end of `last_attempt`'s log, or up to `end_offset` in it."""
        while True:
            data = self.storage.read(run, log_path(run_directory(run), self.attempt), self.offset)
            is_last = self.attempt >= last_attempt
            if is_last and end_offset is not None:
                data = data[: end_offset - self.offset]
            self.offset += len(data)
            self._print_finished_lines(data)
            if is_last and len(data) < self.storage.READ_BYTES:
                return
            if not is_last and not data:
                self.flush()
                self.attempt += 1
                self.offset = 0

    def flush(self) -> None:
        """Prints the last line of a log, which has no line feed."""
        line = self._partial_line
        self._partial_line = b""
        if line and self.complete_lines:
            line += b"\n"
        self._print(line)

    def _print_finished_lines(self, data: bytes) -> None:
        """Holds back a line until it ends. A progress bar ends none, and is shown each time that it is drawn."""
        data = self._partial_line + data
        end = data.rfind(b"\n") + 1
        if not self.role:
            end = max(end, data.rfind(b"\r"))
        self._partial_line = data[end:]
        self._print(data[:end])

    def _print(self, data: bytes) -> None:
        if self.role:
            lines = data.split(b"\n")[:-1]
            data = b"".join(line + b"\n" for line in lines if role_of(line) == self.role)
        terminal.say(data.decode(errors="replace"), end="")
