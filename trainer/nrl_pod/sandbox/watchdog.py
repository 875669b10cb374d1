"""Enforces the limits on memory, processes and disk during a lease.

The kernel's and the kubelet's limits would end the whole pod, and an rlimit holds either for one process or for all
pods of a node. So the agent measures, and on an excess kills all programs, which leaves the sandbox usable.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import time

from . import cgroup, folders, processes
from .confinement import Limits

_INTERVAL_SECONDS = 0.025
_DISK_INTERVAL_SECONDS = 0.1
_QUICK_WALK_SECONDS = 0.003
_WALK_TIME_RATIO = 10  # Walks of many files take at most a tenth of the time, unless the disk fills.
_KILLED = "so all processes were killed"


class Watchdog:
    """Measures the programs of one lease."""

    def __init__(self, limits: Limits, writable_folders: list[str], children: processes.Children) -> None:
        self.excesses: list[str] = []  # A line for each excess so far.
        self.enforcing = asyncio.Lock()  # Held while programs are killed and files removed. No command starts then.
        self._limits = limits
        self._folders = writable_folders
        self._children = children
        self._may_have_processes = asyncio.Event()
        self._measuring_disk = asyncio.Lock()
        self._disk_bytes = 0
        self._walk_seconds = 0.0
        self._next_walk_at = 0.0
        self._free_bytes_at_walk: dict[int, int] = {}
        self._has_unmeasured_files = False

    def on_command_started(self) -> None:
        self._may_have_processes.set()

    async def watch_processes(self) -> None:
        while True:
            await self._may_have_processes.wait()
            await asyncio.sleep(_INTERVAL_SECONDS)
            pids = processes.program_pids()
            self._has_unmeasured_files = True
            if not pids and not self._children.exist():
                self._may_have_processes.clear()
            await self.check_processes(pids)

    async def watch_disk(self) -> None:
        while True:
            if not self._has_unmeasured_files:
                await self._may_have_processes.wait()
            await asyncio.sleep(_DISK_INTERVAL_SECONDS)
            await self.check_disk()

    async def check_processes(self, pids: list[int]) -> None:
        limits = self._limits
        usage = processes.Usage(len(pids), 0)
        if 0 < len(pids) <= limits.processes:
            usage = processes.measure(pids, limits.memory)
        if usage.threads > limits.processes:
            excess = f"the limit of {limits.processes} processes and threads was exceeded"
        elif usage.memory > limits.memory or (pids and cgroup.is_nearly_full(limits.memory)):
            excess = f"the memory limit of {_in_mebibytes(limits.memory)} was exceeded"
        else:
            return
        self.excesses.append(f"{excess}, {_KILLED}")
        async with self.enforcing:
            await self._children.kill_all()
            processes.remove_shared_memory()

    async def check_disk(self) -> None:
        async with self._measuring_disk:
            if not self._is_walk_due() or await self._files_fit():
                return
            excess = f"the disk limit of {_in_mebibytes(self._limits.disk)} was exceeded"
            self.excesses.append(f"{excess}, {_KILLED} and the largest files removed")
            async with self.enforcing:
                await self._children.kill_all()
                await self._free_disk()

    async def has_room_for(self, size: int) -> bool:
        async with self._measuring_disk:
            if self._is_walk_due(size):
                await self._files_fit()
            if self._disk_bytes + size > self._limits.disk:
                return False
            self._has_unmeasured_files = True
            return True

    async def _free_disk(self) -> None:
        """Removes files, since the kubelet evicts a pod whose volume stays too full."""
        for divisor in (2, 8, 64, 512):
            if await self._files_fit():
                return
            with contextlib.suppress(folders.TooDeep):
                await folders.in_slices(folders.remove_files(self._folders, self._limits.disk // divisor))
        if not await self._files_fit():
            for folder in self._folders:
                await folders.in_slices(folders.wipe(folder))
            await self._files_fit()

    async def _files_fit(self) -> bool:
        started_at = time.thread_time()
        self._has_unmeasured_files = False
        self._free_bytes_at_walk = self._free_bytes()
        try:
            self._disk_bytes = await folders.in_slices(folders.file_sizes(self._folders), self._limits.disk)
        except folders.TooDeep:
            self._disk_bytes = self._limits.disk + 1
        self._walk_seconds = time.thread_time() - started_at
        self._next_walk_at = time.monotonic() + _WALK_TIME_RATIO * self._walk_seconds
        return self._disk_bytes <= self._limits.disk

    def _is_walk_due(self, added_bytes: int = 0) -> bool:
        if self._walk_seconds < _QUICK_WALK_SECONDS or time.monotonic() > self._next_walk_at:
            return True
        # Other pods write to the same filesystem, so its growth is only a hint.
        growth = sum(max(self._free_bytes_at_walk[device] - free, 0) for device, free in self._free_bytes().items())
        return self._disk_bytes + growth + added_bytes > self._limits.disk

    def _free_bytes(self) -> dict[int, int]:
        filesystems = {os.stat(folder).st_dev: os.statvfs(folder) for folder in self._folders}  # noqa: PTH116
        return {device: filesystem.f_bfree * filesystem.f_frsize for device, filesystem in filesystems.items()}


def _in_mebibytes(size: int) -> str:
    return f"{size / (1 << 20):.5g} MiB"
