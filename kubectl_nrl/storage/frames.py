"""Reads what `transfer send` writes. A connection that is cut, hangs or garbles is an error, never an end."""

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


def blocks(command: list[str], request: object, total: int) -> Iterator[bytes]:
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as errors:
        given.write(json.dumps(request).encode())
        given.seek(0)
        with subprocess.Popen(command, stdin=given, stdout=subprocess.PIPE, stderr=errors) as process:
            assert process.stdout
            try:
                while total:
                    size, checksum = FRAME.unpack(_exactly(process.stdout.fileno(), FRAME.size))
                    data = _exactly(process.stdout.fileno(), size) if size <= min(total, BLOCK_BYTES) else b""
                    if not data or zlib.crc32(data) != checksum:
                        raise KubectlError("the data was damaged on its way")
                    total -= size
                    yield data
            except EOFError:
                process.wait()
                errors.seek(0)
                said = one_line(errors.read()[-900:].decode(errors="replace")).removeprefix("error: ")
                raise KubectlError(said or "the connection was cut") from None
            finally:
                process.kill()


def _exactly(descriptor: int, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not select.select([descriptor], [], [], _SILENT_SECONDS)[0]:
            raise KubectlError(f"the connection was silent for {_SILENT_SECONDS} s")
        if not (more := os.read(descriptor, min(2**16, size - len(data)))):
            raise EOFError
        data += more
    return bytes(data)
