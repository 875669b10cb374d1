"""Measures and empties the folders that programs write to, whatever the names, modes and depth of their files.

The functions are generators that yield after each file, so that `in_slices` can let the agent's other work go on.
"""

# pathlib has no calls that are relative to an open folder.
# ruff: noqa: PTH101, PTH116, PTH208

from __future__ import annotations

import asyncio
import contextlib
import os
import stat
import time
from collections.abc import Generator, Iterator
from typing import NamedTuple

from .processes import program_pids

MAX_DEPTH = 200
_BLOCK_BYTES = 4096  # The least that a file counts for, which also limits the number of files.
_SLICE_SECONDS = 0.003
_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_LIST_AND_ENTER = stat.S_IRUSR | stat.S_IXUSR


class TooDeep(Exception):
    """Folders are nested more than MAX_DEPTH deep, so their size is not known."""


class Entry(NamedTuple):
    parent: int | None  # The descriptor of its folder.
    name: str
    status: os.stat_result


async def in_slices(sizes: Generator[int, None, None], stop_above: float = float("inf")) -> int:
    """Returns the sum of what a generator yields, and lets other tasks run meanwhile."""
    total = 0
    pause_at = time.monotonic() + _SLICE_SECONDS
    with contextlib.closing(sizes):
        for size in sizes:
            total += size
            if total > stop_above:
                break
            if time.monotonic() > pause_at:
                await asyncio.sleep(0)
                pause_at = time.monotonic() + _SLICE_SECONDS
    return total


def file_sizes(folders: list[str]) -> Generator[int, None, None]:
    """Yields the bytes that each file takes, including those that are deleted and still open."""
    for folder in folders:
        for entry in walk(folder):
            yield _bytes_taken(entry.status)
    yield from _deleted_file_sizes({os.stat(folder).st_dev for folder in folders})


def remove_files(folders: list[str], min_bytes: int) -> Generator[int, None, None]:
    """Removes the files that take at least `min_bytes`."""
    for folder in folders:
        for entry in walk(folder):
            if stat.S_ISREG(entry.status.st_mode) and entry.status.st_blocks * 512 >= min_bytes:
                with contextlib.suppress(OSError):  # Its folder is read-only. Wiping gets it, if need be.
                    os.unlink(entry.name, dir_fd=entry.parent)
            yield 0


def wipe(folder: str) -> Generator[int, None, None]:
    """Empties a folder. No program may be running, since this holds only one folder open, and goes up by `..`."""
    mode = stat.S_IMODE(os.stat(folder).st_mode)
    is_locked = not os.access(folder, os.R_OK | os.W_OK | os.X_OK)
    if is_locked:
        os.chmod(folder, mode | stat.S_IRWXU)
    current = os.open(folder, _OPEN_FOLDER)
    subfolders: list[list[str]] = []  # Those left to remove, at each level down to the current one.
    try:
        while True:
            subfolders.append([])
            with os.scandir(current) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        subfolders[-1].append(entry.name)
                    else:
                        os.unlink(entry.name, dir_fd=current)
                    yield 0
            while not subfolders[-1]:
                subfolders.pop()
                if not subfolders:
                    return
                current = _move(current, "..")
                os.rmdir(subfolders[-1].pop(), dir_fd=current)
                yield 0
            os.chmod(subfolders[-1][-1], stat.S_IRWXU, dir_fd=current)
            current = _move(current, subfolders[-1][-1])
    finally:
        os.close(current)


def walk(folder: str) -> Iterator[Entry]:
    """Yields all below a folder that is on its filesystem. What programs change meanwhile may be missed."""
    return _walk(Entry(None, folder, os.stat(folder)), 0)


def _walk(folder: Entry, depth: int) -> Iterator[Entry]:
    if depth > MAX_DEPTH:
        raise TooDeep
    with contextlib.suppress(OSError), _opened(folder) as descriptor, os.scandir(descriptor) as children:
        for child in children:
            try:
                entry = Entry(descriptor, child.name, child.stat(follow_symlinks=False))
            except OSError:
                continue
            if entry.status.st_dev != folder.status.st_dev:
                continue
            yield entry
            if stat.S_ISDIR(entry.status.st_mode):
                yield from _walk(entry, depth + 1)


@contextlib.contextmanager
def _opened(folder: Entry) -> Iterator[int]:
    """Opens a folder. One that a program has made unreadable is readable during the block."""
    mode = stat.S_IMODE(folder.status.st_mode)
    is_locked = mode & _LIST_AND_ENTER != _LIST_AND_ENTER
    if is_locked:
        os.chmod(folder.name, mode | _LIST_AND_ENTER, dir_fd=folder.parent)
    descriptor = os.open(folder.name, _OPEN_FOLDER, dir_fd=folder.parent)
    try:
        yield descriptor
    finally:
        with contextlib.suppress(OSError):
            if is_locked and stat.S_IMODE(os.fstat(descriptor).st_mode) == mode | _LIST_AND_ENTER:
                os.fchmod(descriptor, mode)
        os.close(descriptor)


def _move(current: int, name: str) -> int:
    descriptor = os.open(name, _OPEN_FOLDER, dir_fd=current)
    os.close(current)
    return descriptor


def _bytes_taken(status: os.stat_result) -> int:
    names = 1 if stat.S_ISDIR(status.st_mode) else max(status.st_nlink, 1)
    return max(status.st_blocks * 512 // names, _BLOCK_BYTES)


def _deleted_file_sizes(devices: set[int]) -> Iterator[int]:
    counted = set()
    for pid in program_pids():
        try:
            descriptors = os.listdir(f"/proc/{pid}/fd")
        except OSError:
            continue
        for descriptor in descriptors:
            try:
                status = os.stat(f"/proc/{pid}/fd/{descriptor}")
            except OSError:
                continue
            identity = (status.st_dev, status.st_ino)
            if status.st_nlink == 0 and status.st_dev in devices and identity not in counted:
                counted.add(identity)
                yield _bytes_taken(status)
            else:
                yield 0
