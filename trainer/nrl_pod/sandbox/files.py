"""Reads and writes files for the client. A program may have put a FIFO, a device or any link in a file's place."""

# pathlib takes no bytes, and would drop the slash at the end of a path.
# ruff: noqa: ASYNC230, PTH103, PTH116, PTH120

from __future__ import annotations

import errno
import os
import stat

from .wire import CHUNK_BYTES, MAX_FILE_BYTES, Stream


async def send_file(path: str, stream: Stream) -> None:
    """Answers with the file's size and then its contents."""
    descriptor = _open_regular_file(path, os.O_RDONLY)
    try:
        size = os.fstat(descriptor).st_size
        if size > MAX_FILE_BYTES:
            raise OSError(errno.EFBIG, f"File is larger than the {MAX_FILE_BYTES >> 20} MiB that can be read")
        contents = bytearray()
        # A program may be writing to it.
        while len(contents) < size and (chunk := os.read(descriptor, min(size - len(contents), 16 * CHUNK_BYTES))):
            contents += chunk
    finally:
        os.close(descriptor)
    await stream.send_message({"size": len(contents)})
    await stream.send(contents)


async def receive_file(path: str, stream: Stream, writable_folders: list[str]) -> None:
    """Writes the rest of the stream to a file."""
    parent = os.path.dirname(_encode(path))
    if parent:
        os.makedirs(parent, exist_ok=True)
    with open(_open_regular_file(path, os.O_WRONLY | os.O_CREAT), "wb") as file:
        if os.fstat(file.fileno()).st_dev not in {os.stat(folder).st_dev for folder in writable_folders}:
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        file.truncate()
        while chunk := await stream.receive():
            file.write(chunk)
    await stream.send_message({})


def size_of(path: str) -> int:
    """Returns the bytes that replacing a file would free."""
    try:
        return os.stat(_encode(path)).st_blocks * 512
    except OSError:
        return 0


def _open_regular_file(path: str, flags: int) -> int:
    descriptor = os.open(_encode(path), flags | os.O_NONBLOCK | os.O_NOCTTY, 0o666)
    status = os.fstat(descriptor)
    # In /proc, the agent may open files about itself that programs may not.
    if stat.S_ISREG(status.st_mode) and status.st_dev != os.stat("/proc").st_dev:
        return descriptor
    os.close(descriptor)
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    raise OSError(errno.EINVAL, "Not a regular file")


def _encode(path: str) -> bytes:
    return path.encode("utf-8", "replace")
