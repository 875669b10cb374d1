"""`python -m nrl_pod.debugger FOLDER PID pdb|ide` joins its input and output to a paused process.

It prints nothing if that process is not paused.
"""

import os
import select
import socket
import sys
from contextlib import suppress
from pathlib import Path

from nrl_pod.debugger import markers

_CHUNK_BYTES = 2**16
_STDIN = 0


def _relay(connection: socket.socket) -> None:
    """Copies standard input to the connection, and the connection to standard output, until either ends."""
    while True:
        readable, _, _ = select.select([_STDIN, connection.fileno()], [], [])
        if _STDIN in readable:
            data = os.read(_STDIN, _CHUNK_BYTES)
            if not data:
                return
            connection.sendall(data)
        else:
            data = connection.recv(_CHUNK_BYTES)
            if not data:
                return
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    folder, pid, request = sys.argv[1:]
    if paused := markers.call(Path(folder), int(pid), "ide" if request == "ide" else "pdb"):
        with paused, suppress(ConnectionError):
            _relay(paused)
