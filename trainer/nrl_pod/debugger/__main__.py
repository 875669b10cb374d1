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

_CHUNK = 2**16


def _relay(connection: socket.socket) -> None:
    sources = [0, connection.fileno()]
    while True:
        if 0 not in select.select(sources, [], [])[0]:
            if not (data := connection.recv(_CHUNK)):
                return
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
        elif data := os.read(0, _CHUNK):
            connection.sendall(data)
        else:
            return


if __name__ == "__main__":
    folder, pid, request = sys.argv[1:]
    if paused := markers.call(Path(folder), int(pid), "ide" if request == "ide" else "pdb"):
        with paused, suppress(ConnectionError):
            _relay(paused)
