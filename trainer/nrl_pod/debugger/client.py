"""The plugin's connection, as the file that pdb reads and writes.

Lines come in as they were typed. Out goes a JSON object a line: text to `say`, an `ask` for a line, and the `end`.
"""

import json
import socket
from contextlib import suppress
from typing import Literal

_REQUEST_SECONDS = 2


class Client:
    """One connection from the plugin. Its first line is the request: `pdb`, `ide` or `release`."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._lines = connection.makefile("rb")
        self._ended = False
        connection.settimeout(_REQUEST_SECONDS)
        self.request = self._lines.readline().decode(errors="replace").strip()
        connection.settimeout(None)

    @property
    def connected(self) -> bool:
        """Whether the other side is still there. It never waits."""
        try:
            return not self._ended and bool(self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except BlockingIOError:
            return True
        except OSError:
            return False

    def write(self, text: str) -> int:
        self._send(say=text)
        return len(text)

    def flush(self) -> None:
        """Does nothing, since no output is buffered."""

    def readline(self) -> str:
        """Asks for a line, and returns it. Half a line, which a lost connection may leave, counts as none."""
        self._send(ask=True)
        with suppress(OSError):
            if (line := self._lines.readline()).endswith(b"\n") and not self._ended:
                return line.decode(errors="replace")
        return ""

    def end(self, how: Literal["continued", "left", "listening", "refused"], **details: object) -> None:
        """Tells the plugin how the session has ended, and hangs up."""
        self._send(end=how, **details)
        self.hang_up()

    def interrupt(self, why: str) -> None:
        """Ends the session from another thread, which must not wait for a client that no longer reads."""
        with suppress(OSError):
            self._socket.send(_encode({"end": "refused", "why": why}), socket.MSG_DONTWAIT)
        self.hang_up()

    def hang_up(self) -> None:
        """Closes the connection, which also wakes a thread that reads or writes."""
        self._ended = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _send(self, **message: object) -> None:
        with suppress(OSError):  # The next read shows that it has gone.
            self._socket.sendall(_encode(message))


def _encode(message: dict[str, object]) -> bytes:
    return json.dumps(message).encode() + b"\n"
