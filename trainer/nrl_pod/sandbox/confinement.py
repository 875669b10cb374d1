"""Checks that the agent is in a sandbox, and sets the restrictions that it and all of its programs keep."""

from __future__ import annotations

import ctypes
import os
import re
import resource
import signal
from pathlib import Path
from typing import NamedTuple

from . import syscall_filter

WORKING_FOLDER = "/sandbox"
TEMPORARY_FOLDER = "/tmp"
SHARED_MEMORY_TABLE = Path("/proc/sysvipc/shm")

_OPTIONAL_FOLDERS = ("/dev/shm", "/dev/mqueue")
_MAX_OPEN_FILES = 4096
_PR_SET_DUMPABLE, _PR_SET_NO_NEW_PRIVS, _PR_SET_THP_DISABLE = 4, 38, 41

libc = ctypes.CDLL(None, use_errno=True)


class Unsafe(Exception):
    """The agent cannot be sure that its sandbox is confined or clean, so it exits."""


class Limits(NamedTuple):
    """The limits on all programs of a lease together. Sizes are in bytes."""

    memory: int
    disk: int
    processes: int
    output: int


class Mount(NamedTuple):
    path: str
    filesystem: str
    is_writable: bool


def mounts() -> dict[str, Mount]:
    """Returns the visible mounts by path."""
    by_path = {}
    for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).splitlines():
        fields = line.split(" ")
        path = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), fields[4])
        by_path[path] = Mount(path, fields[fields.index("-") + 1], "rw" in fields[5].split(","))
    return by_path


def shared_memory_segments() -> list[dict[str, int]]:
    """Returns the System V segments, each as the columns of the kernel's table."""
    if not SHARED_MEMORY_TABLE.exists():
        return []
    names, *rows = (line.split() for line in SHARED_MEMORY_TABLE.read_text().splitlines())
    return [{name: int(row[column]) for column, name in enumerate(names)} for row in rows]


def require_sandbox(extra_folders: list[str]) -> list[str]:
    """Returns the folders that programs may write to. Raises Unsafe if killing and wiping all could harm others."""
    if os.getpid() != 1 or Path("/proc/self").resolve().name != "1":
        raise Unsafe("the agent ends all processes that it sees, so it runs only as process 1 of its own PID namespace")
    if re.search(r"^Cap(Eff|Prm):\s*0*[1-9a-f]", Path("/proc/self/status").read_text(), re.MULTILINE):
        raise Unsafe("programs would inherit the agent's capabilities; drop them all")
    if shared_memory_segments():
        raise Unsafe("the agent removes all shared memory that it sees, so it needs an IPC namespace of its own")

    volumes = [path for path in mounts() if os.access(path, os.W_OK)]
    folders = [WORKING_FOLDER, TEMPORARY_FOLDER, *(path for path in _OPTIONAL_FOLDERS if path in volumes)]
    folders += extra_folders
    for folder in folders:
        if folder not in volumes or any(Path(folder).iterdir()):
            raise Unsafe(f"the agent wipes {folder}, so that must be an empty, writable volume of its own")
    return folders


def restrict(limits: Limits) -> bool:
    """Restricts this process and its future children. Returns whether the filter of system calls is in force."""
    os.closerange(3, _MAX_OPEN_FILES)
    os.chdir(WORKING_FOLDER)
    os.umask(0o022)
    # Process 1 gets only the signals that it has a handler for.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if _prctl(_PR_SET_DUMPABLE, 0) or _prctl(_PR_SET_NO_NEW_PRIVS, 1):
        raise Unsafe(f"the agent cannot keep programs from tracing it: {os.strerror(ctypes.get_errno())}")
    _prctl(_PR_SET_THP_DISABLE, 1)  # With huge pages, memory fills several times as fast between two measurements.

    _lower_limit(resource.RLIMIT_CORE, 0)
    _lower_limit(resource.RLIMIT_NOFILE, _MAX_OPEN_FILES)
    # These two lie above the sandbox's limits, so that the watchdog sees the excess and names it.
    _lower_limit(resource.RLIMIT_FSIZE, limits.disk + (1 << 20))
    if _has_own_process_count():
        _lower_limit(resource.RLIMIT_NPROC, 2 * limits.processes + 8)
    return syscall_filter.install(libc, allows_shared_memory=SHARED_MEMORY_TABLE.exists())


def _prctl(option: int, value: int) -> int:
    return int(libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def _lower_limit(kind: int, value: int) -> None:
    _, hard = resource.getrlimit(kind)
    if hard != resource.RLIM_INFINITY:
        value = min(value, hard)
    resource.setrlimit(kind, (value, value))


def _has_own_process_count() -> bool:
    """Whether RLIMIT_NPROC counts only this sandbox, as in bubblewrap's user namespace from Linux 5.14 on.

    In a pod it counts all of the node's processes that have the same user.
    """
    user_map = Path("/proc/self/uid_map")
    maps_one_user = user_map.exists() and user_map.read_text().split()[2:] == ["1"]
    version = [int(number) for number in re.findall(r"\d+", os.uname().release)[:2]]
    return maps_one_user and version >= [5, 14]
