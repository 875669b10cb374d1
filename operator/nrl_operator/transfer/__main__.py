"""`python -m nrl_operator.transfer VERB LOCATION …`, which the plugin runs in a pod that can reach a run's storage.

The verbs that need pydantic import it themselves, so that an upload need not wait for it.
"""

import errno
import hashlib
import json
import struct
import sys
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path

from nrl_api.errors import UserError
from nrl_api.storage import fs

FRAME = struct.Struct(">II")  # Before each block that `send` writes: its length and its CRC-32.
BLOCK_BYTES = 2**23
REFUSED = 3  # The exit code of a failure that another try would not mend.
_TRANSIENT_ERRNOS = (errno.EIO, errno.ESTALE, errno.EBUSY)


def read(file: Path, offset: str, size: str) -> None:
    """Prints a range of a file. A missing file is empty."""
    from nrl_api.storage.appendable_file import AppendableFile

    sys.stdout.buffer.write(AppendableFile(file).read(int(offset), int(size)))


def send(folder: Path) -> None:
    """Prints, in frames, the ranges that standard input lists, each as a file's name, an offset and a size."""
    from nrl_api.storage.appendable_file import AppendableFile

    file_named = cache(lambda name: AppendableFile(folder / name))
    for name, offset, size in json.load(sys.stdin):
        for block_offset in range(offset, offset + size, BLOCK_BYTES):
            block_size = min(BLOCK_BYTES, offset + size - block_offset)
            data = file_named(name).read(block_offset, block_size)
            if len(data) != block_size:
                raise UserError(f"{name} was removed or replaced while it was read; try again")
            sys.stdout.buffer.writelines([FRAME.pack(block_size, zlib.crc32(data)), data])


def checksum(file: Path) -> None:
    """Prints the file's SHA-256, or an empty line if it is missing."""
    print(fs.sha256(file) or "")


def write(file: Path, digest: str) -> None:
    """Writes standard input to the file, which appears only if it has that SHA-256.

    Another launch may be writing the same file, and a lost connection looks like the end of the input.
    """
    if fs.sha256(file) == digest:
        while sys.stdin.buffer.read(BLOCK_BYTES):
            pass
        return
    received = hashlib.sha256()
    with fs.replacing(file) as stream:
        while block := sys.stdin.buffer.read(BLOCK_BYTES):
            received.update(block)
            stream.write(block)
        if received.hexdigest() != digest:
            raise ConnectionError("the upload was cut short")
    print("written")


def ask(location: Path, serialized_query: str) -> None:
    """Prints the response to a query."""
    from nrl_operator.transfer import queries

    print(queries.execute_serialized(location, serialized_query))


def main(verb: str, location: str, *arguments: str) -> int:
    """Runs a verb, and returns the exit code: 1 if another try may work, and `REFUSED` if not."""
    verbs: dict[str, Callable[..., None]] = {
        "read": read,
        "send": send,
        "checksum": checksum,
        "write": write,
        "ask": ask,
        "remove": fs.remove,
    }
    try:
        target = fs.to_path(location)
        with fs.as_os_errors(target):
            verbs[verb](target, *arguments)
    except (OSError, UserError) as error:
        print(f"cannot use {location}: {error}", file=sys.stderr)
        return 1 if _is_transient(error) else REFUSED
    return 0


def _is_transient(error: Exception) -> bool:
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    return isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS


if __name__ == "__main__":
    fs.share_new_files_with_group()
    sys.exit(main(*sys.argv[1:]))
