"""Counts, measures, reaps and ends the sandbox's processes."""

# pathlib would triple the cost of a measurement, of which there are 40 a second.
# ruff: noqa: PTH123, PTH208

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import signal
import struct
import time
from typing import NamedTuple

from .confinement import Unsafe, libc, shared_memory_segments

_NUMERIC_FIELD = re.compile(rb"^(Threads|Rss\w+|Pss\w*|Swap\w*|VmRSS|VmPTE|VmSwap):\s+(\d+)", re.MULTILINE)
_KILL_SECONDS = 20
_REAPED_AT_ONCE = 1000
_IPC_RMID = 0
_SIGNAL_SET_BYTES = 128


class Usage(NamedTuple):
    threads: int
    memory: int


class Children:
    """Reaps all processes that end, since orphans become the agent's, and reports on those that are awaited."""

    def __init__(self) -> None:
        self._exit_codes: dict[int, asyncio.Future[int]] = {}
        # With a handler, a program could send the signal so often that nothing but the handler ran.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        mask = struct.pack("L", 1 << (signal.SIGCHLD - 1)).ljust(_SIGNAL_SET_BYTES, b"\0")
        self._signals = libc.signalfd(-1, mask, os.O_NONBLOCK | os.O_CLOEXEC)
        asyncio.get_running_loop().add_reader(self._signals, self._on_signal)

    def exit_code(self, pid: int) -> asyncio.Future[int]:
        """Returns the future exit code of a child that was just started. As in a shell, signal N gives 128 + N."""
        self._exit_codes[pid] = asyncio.get_running_loop().create_future()
        return self._exit_codes[pid]

    def exist(self) -> bool:
        """Whether there is any child. Unlike a listing of /proc, this misses no program that keeps forking anew."""
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
        return True

    async def kill_all(self) -> None:
        """Returns when the agent is the only process."""
        if os.getpid() != 1:
            raise Unsafe("only process 1 of a sandbox may end all processes")
        deadline = time.monotonic() + _KILL_SECONDS
        while True:
            # The kernel signals all under one lock, so no fork escapes.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(-1, signal.SIGKILL)
            self._reap()
            if not program_pids():
                return
            if time.monotonic() > deadline:
                raise Unsafe(f"a process has not ended {_KILL_SECONDS} s after SIGKILL")
            await asyncio.sleep(0.001)

    def _on_signal(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self._signals, 1024)
        self._reap()

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            for _ in range(_REAPED_AT_ONCE):
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return
                exit_code = self._exit_codes.pop(pid, None)
                if exit_code and not exit_code.done():
                    exit_code.set_result(
                        128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
                    )
            asyncio.get_running_loop().call_soon(self._reap)


def program_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit() and name != "1"]


def kill_session(leader: int) -> None:
    """Kills a command with all that it started, except what has begun a session of its own."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
    for pid in program_pids():
        with contextlib.suppress(ProcessLookupError):
            if pid == leader or os.getsid(pid) == leader:
                os.kill(pid, signal.SIGKILL)


def remove_shared_memory() -> None:
    """Removes the System V segments, which outlast their processes."""
    for segment in shared_memory_segments():
        libc.shmctl(segment["shmid"], _IPC_RMID, None)


def measure(pids: list[int], memory_limit: int) -> Usage:
    """Returns what the processes use. Pages of files, which the kernel can drop, do not count.

    Processes share pages after a fork. It is slow to find out which, so that is done only to confirm an excess.
    """
    statuses = {pid: _status(pid) for pid in pids}
    threads = sum(status.get(b"Threads", 0) for status in statuses.values())
    overhead = sum(status.get(b"VmPTE", 0) for status in statuses.values()) << 10
    segments = shared_memory_segments()
    overhead += sum(segment.get("rss", segment["size"]) for segment in segments if not segment["nattch"])
    memory = overhead + sum(map(_resident_bytes, statuses.values()))
    if memory > memory_limit and len(pids) > 1:
        memory = overhead + sum(map(_proportional_bytes, pids))
    return Usage(threads, memory)


def _status(pid: int) -> dict[bytes, int]:
    status = _numeric_fields(f"/proc/{pid}/status")
    if b"VmRSS" not in status and status.get(b"Threads", 0) > 1:
        # The first thread has ended, and only the others show the memory.
        with contextlib.suppress(OSError):
            status.update(_numeric_fields(f"/proc/{pid}/task/{os.listdir(f'/proc/{pid}/task')[-1]}/status"))
    return status


def _resident_bytes(status: dict[bytes, int]) -> int:
    anonymous = status.get(b"RssAnon", status.get(b"VmRSS", 0))  # gVisor has only the latter.
    return (anonymous + status.get(b"RssShmem", 0) + status.get(b"VmSwap", 0)) << 10


def _proportional_bytes(pid: int) -> int:
    """Returns a process's memory, with each shared page divided among those that share it."""
    shares = _numeric_fields(f"/proc/{pid}/smaps_rollup")
    if not shares:
        return _resident_bytes(_status(pid))
    return (shares[b"Pss"] - shares.get(b"Pss_File", 0) + shares.get(b"SwapPss", 0)) << 10


def _numeric_fields(path: str) -> dict[bytes, int]:
    try:
        with open(path, "rb", buffering=0) as file:
            return {name: int(value) for name, value in _NUMERIC_FIELD.findall(file.read())}
    except OSError:  # The process has ended, or has hidden this file.
        return {}
