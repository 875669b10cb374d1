"""Prints the logs of a run's attempts. It reads by position, so a lost connection neither drops nor repeats a line."""

import re
from dataclasses import dataclass

from kubectl_nrl.cluster.kubectl import Kubectl, Object, observed_phase
from kubectl_nrl.output import terminal
from kubectl_nrl.storage.client import StorageClient, run_directory
from kubectl_nrl.storage.results import is_directory
from nrl_api.errors import UserError
from nrl_api.names import INACTIVE_PHASES
from nrl_api.status import Status
from nrl_api.storage.run_directory import log_path
from nrl_operator.transfer.log_index import role_of
from nrl_operator.transfer.queries import FindLines, LogWindow


@dataclass(frozen=True)
class LogSelection:
    """The lines of a run's logs to print. None selects all."""

    attempt: int | None
    role: str | None
    line_count: int | None  # Of the last ones.
    seconds: float | None  # The greatest age.


def print_logs(kubectl: Kubectl, storage: StorageClient, run: Object, selection: LogSelection, *, follow: bool) -> None:
    """Prints the selected lines so far, and with `follow` also the later ones, until the run is at rest."""
    name = run["metadata"]["name"]
    attempt = selection.attempt
    role = selection.role
    line_count = selection.line_count
    follow = follow and not is_directory(run)
    _require_selectable(run, selection)

    reader = None
    for current in kubectl.watch(run):
        status = Status.model_validate(current.get("status", {}))
        started = _started_attempts(status)
        chosen_attempt_has_ended = bool(attempt and started and not _is_open(status, attempt))
        is_last_poll = not follow or observed_phase(current) in INACTIVE_PHASES or chosen_attempt_has_ended
        if not started or not status.run_directory:
            if is_last_poll:
                reason = status.message or "no status"
                raise UserError(f"{name} has no log, since its trainer has not started: {reason}")
            continue
        last_attempt = attempt or started[-1]
        end_offset = None
        if not reader:  # The first poll that finds a log also finds where to start in it.
            window = LogWindow(attempt=1, offset=0, end=0)
            if attempt or selection.seconds or line_count is not None:
                query = FindLines(
                    first=attempt or 1, last=last_attempt, role=role, tail=line_count, seconds=selection.seconds
                )
                window = storage.query(current, status.run_directory, query)
            if attempt and is_last_poll and not window.end:
                raise UserError(f"attempt {attempt} of {name} has no log; see kubectl nrl status {name}")
            if window.empty and is_last_poll:
                return
            if line_count and not follow:
                end_offset = window.end
            complete_lines = bool(role) or line_count is not None
            reader = LogReader(storage, window.attempt, window.offset, role, complete_lines)
        reader.catch_up(current, last_attempt, end_offset)
        if is_last_poll:
            reader.flush()
            return


def _require_selectable(run: Object, selection: LogSelection) -> None:
    name = run["metadata"]["name"]
    role = selection.role
    if role not in (None, "head") and "entrypoint" in run["spec"]:
        raise UserError(f"--role {role}: {name} runs a program of its own, whose workers have no roles; leave it out")
    status = Status.model_validate(run.get("status", {}))
    newest_attempt = max([1, *_started_attempts(status), *(attempt.number for attempt in status.attempts)])
    if selection.attempt and selection.attempt > newest_attempt:
        raise UserError(f"{name} has no attempt {selection.attempt}; its newest is {newest_attempt}")


def _started_attempts(status: Status) -> list[int]:
    """Returns the numbers of the attempts that may have a log, in order."""
    numbers = {attempt.number for attempt in status.attempts if attempt.head}
    if status.logs and (newest_log := re.search(r"attempt-(\d+)\.log$", status.logs.path)):
        numbers.add(int(newest_log[1]))
    return sorted(numbers)


def _is_open(status: Status, number: int) -> bool:
    return any(attempt.number == number and not attempt.outcome for attempt in status.attempts)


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
