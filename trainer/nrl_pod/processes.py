"""Finds and ends the processes that a program has started. It reads /proc, so without Linux it finds none."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

# The program, its Ray workers and all that they start inherit this variable. It names the pod and the attempt.
MARK = "NRL_PROCESS_MARK"
_PATIENCE_SECONDS = 5  # A process that waits for a device or a file system dies only afterwards.


def mark_of(door: str, attempt: str) -> str:
    return f"{door}|{attempt}"


def end_descendants() -> None:
    _end(lambda: _descendants_of(os.getpid()))


def end_marked(mark: str) -> None:
    _end(lambda: [pid for pid, value in _marks() if value == mark])


def end_leftovers(door: str, current_mark: str | None) -> None:
    """Ends what earlier attempts on this pod have left, as one whose runner was killed does."""
    prefix = mark_of(door, "")
    _end(lambda: [pid for pid, value in _marks() if value.startswith(prefix) and value != current_mark])


def _end(find: Callable[[], list[int]]) -> None:
    """It looks again until none is left, since one may start another meanwhile."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (pids := find()) and time.monotonic() < deadline:
        for pid in pids:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)


def _descendants_of(ancestor: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for pid, stat in _read_for_each_process("stat"):
        fields = stat.rpartition(b")")[2].split()  # Those after the name, which may hold anything.
        state = fields[0]
        parent = fields[1]
        threads = fields[17]
        if state != b"Z" or int(threads) > 1:  # A process shows as a zombie once its first thread has ended.
            children.setdefault(int(parent), []).append(pid)
    descendants = children.pop(ancestor, [])
    for pid in descendants:  # The list grows as it is walked.
        descendants += children.pop(pid, [])
    return descendants


def _marks() -> Iterator[tuple[int, str]]:
    prefix = f"{MARK}=".encode()
    for pid, environment in _read_for_each_process("environ"):
        for variable in environment.split(b"\0"):
            if variable.startswith(prefix) and pid != os.getpid():
                yield pid, os.fsdecode(variable[len(prefix) :])


def _read_for_each_process(name: str) -> Iterator[tuple[int, bytes]]:
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # It has just ended, or is another user's.
            if data := (folder / name).read_bytes():
                yield int(folder.name), data
