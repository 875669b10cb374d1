"""Finds and ends the processes that a program has started. It reads /proc, so without Linux it finds none."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

# The program, its Ray workers and all that they start inherit this variable. It names the pod and the attempt.
MARK = "NRL_PROCESS_MARK"
_KILL_TIMEOUT_SECONDS = 5  # A process that waits for a device or a file system dies only afterwards.


def mark_of(pod_folder: str, attempt: str) -> str:
    """Returns the value of `MARK` for one attempt in one pod."""
    return f"{pod_folder}|{attempt}"


def end_descendants() -> None:
    """Kills all descendants of this process."""
    _kill_all(lambda: _descendants_of(os.getpid()))


def end_marked(mark: str) -> None:
    """Kills all other processes that carry the mark."""
    _kill_all(lambda: [pid for pid, value in _marks() if value == mark])


def end_leftovers(pod_folder: str, current_mark: str | None) -> None:
    """Ends what earlier attempts on this pod have left, as one whose runner was killed does."""
    prefix = mark_of(pod_folder, "")
    _kill_all(lambda: [pid for pid, value in _marks() if value.startswith(prefix) and value != current_mark])


def _kill_all(find: Callable[[], list[int]]) -> None:
    """Kills what `find` returns, again until none is left, since one process may start another meanwhile."""
    deadline = time.monotonic() + _KILL_TIMEOUT_SECONDS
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
    """Yields the id and the mark of each other process that has one."""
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
