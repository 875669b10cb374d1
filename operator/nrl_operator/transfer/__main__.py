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
from nrl_api.storage.fs import read_range as read_range

FRAME = struct.Struct(">II")  # Before each block that `send` writes: its length and its CRC-32.
BLOCK_BYTES = 2**23
REFUSED = 3  # The exit code of a failure that another try would not mend.
_PASSING = (errno.EIO, errno.ESTALE, errno.EBUSY)


def read(file: Path, offset: str, size: str) -> None:
    """A missing file is empty."""
    from nrl_api.storage.appendable_file import AppendableFile

    sys.stdout.buffer.write(AppendableFile(file).read(int(offset), int(size)))


def send(folder: Path) -> None:
    """The ranges that standard input lists, each as a file's name, an offset and a size."""
    from nrl_api.storage.appendable_file import AppendableFile

    file_named = cache(lambda name: AppendableFile(folder / name))
    for name, offset, size in json.load(sys.stdin):
        for at in range(offset, offset + size, BLOCK_BYTES):
            wanted = min(BLOCK_BYTES, offset + size - at)
            data = file_named(name).read(at, wanted)
            if len(data) != wanted:
                raise UserError(f"{name} was removed or replaced while it was read; try again")
            sys.stdout.buffer.writelines([FRAME.pack(wanted, zlib.crc32(data)), data])


def checksum(file: Path) -> None:
    print(fs.sha256(file) or "")


def write(file: Path, digest: str) -> None:
    """From standard input. Another launch may be writing the same file, and a lost connection looks like its end."""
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


def ask(location: Path, question: str) -> None:
    from nrl_operator.transfer import queries

    print(queries.execute(location, question))


def main(verb: str, location: str, *arguments: str) -> int:
    verbs: dict[str, Callable[..., None]] = {
        each.__name__: each for each in (read, send, checksum, write, ask, fs.remove)
    }
    try:
        with fs.as_os_errors(target := fs.to_path(location)):
            verbs[verb](target, *arguments)
    except (OSError, UserError) as error:
        print(f"cannot use {location}: {error}", file=sys.stderr)
        passing = isinstance(error, ConnectionError | TimeoutError) or getattr(error, "errno", None) in _PASSING
        return 1 if passing else REFUSED
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
