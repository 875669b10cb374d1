"""Reads the output of `transfer send`: blocks, each after a header with its length and its CRC-32.

A connection that is cut, hangs or garbles a block is an error, and is never taken for the end of the data.
"""

import json
import os
import select
import subprocess
import tempfile
import zlib
from collections.abc import Iterator

from kubectl_nrl.cluster.kubectl import KubectlError
from nrl_api.errors import one_line
from nrl_operator.transfer.__main__ import BLOCK_BYTES, FRAME

_SILENT_SECONDS = 90


def read_blocks(command: list[str], request: object, total_bytes: int) -> Iterator[bytes]:
    """Runs the command with `request` as its JSON input, and yields its blocks until `total_bytes` have come."""
    remaining = total_bytes
    with tempfile.TemporaryFile() as request_file, tempfile.TemporaryFile() as errors:
        request_file.write(json.dumps(request).encode())
        request_file.seek(0)
        with subprocess.Popen(command, stdin=request_file, stdout=subprocess.PIPE, stderr=errors) as process:
            assert process.stdout
            try:
                while remaining:
                    block = _read_block(process.stdout.fileno(), min(remaining, BLOCK_BYTES))
                    remaining -= len(block)
                    yield block
            except EOFError:
                process.wait()
                errors.seek(0)
                reason = one_line(errors.read()[-900:].decode(errors="replace")).removeprefix("error: ")
                raise KubectlError(reason or "the connection was cut") from None
            finally:
                process.kill()


def _read_block(descriptor: int, max_bytes: int) -> bytes:
    size, checksum = FRAME.unpack(_read_exactly(descriptor, FRAME.size))
    if 0 < size <= max_bytes:
        block = _read_exactly(descriptor, size)
        if zlib.crc32(block) == checksum:
            return block
    raise KubectlError("the data was damaged on its way")


def _read_exactly(descriptor: int, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        readable, _, _ = select.select([descriptor], [], [], _SILENT_SECONDS)
        if not readable:
            raise KubectlError(f"the connection was silent for {_SILENT_SECONDS} s")
        received = os.read(descriptor, min(2**16, size - len(data)))
        if not received:
            raise EOFError
        data += received
    return bytes(data)
