"""The server through which a debugger reaches a process, which has one from its first pause on.

Its own thread accepts connections and keeps the marker up to date. The paused thread polls in `wait` for the client
that the server's thread has accepted. Only one thread is paused at a time.
"""

import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nrl_pod.debugger import markers
from nrl_pod.debugger.client import Client
from nrl_pod.debugger.ide import Ide, start_unstoppable

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.05


class DebugServer:
    """Listens on a Unix socket in the pod folder, and hands each debugger to the paused thread."""

    def __init__(self, folder: Path) -> None:
        self.ide = Ide()
        self.released = False
        self.skipped: set[str] = set()  # The locations of the breakpoints that the user has turned off.
        self.paused_thread: int | None = None
        self._pause_lock = threading.Lock()
        self._pause: markers.Pause = {}
        self._client: Client | None = None
        self._marker = markers.Marker(folder)
        path = markers.socket_path(folder, os.getpid())
        path.unlink(missing_ok=True)
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(str(path))
        path.chmod(0o600)
        self._socket.listen()
        self._socket.settimeout(_POLL_SECONDS)
        start_unstoppable(self._serve, "debugger")

    @contextmanager
    def paused(self, who: str, where: str, exception: str | None) -> Iterator[None]:
        """Shows this thread as paused for the duration. Any other thread that pauses waits for its turn."""
        with self._pause_lock:
            self._pause = {"who": who, "where": where, "exception": exception, "pid": os.getpid()}
            self.paused_thread = threading.get_ident()
            try:
                yield
            finally:
                self.paused_thread = None

    def wait(self) -> Client | Ide | None:
        """Waits for a debugger, and returns it. None means that the thread must go on without one."""
        while not self.released:
            if self.ide.attached:
                return self.ide
            if (client := self._client) and client.connected:
                if client.request == "pdb":
                    return client
                self._open_port(client)
            time.sleep(_POLL_SECONDS)
        return None

    @property
    def attached(self) -> bool:
        return self.ide.attached or bool(self._client and self._client.connected)

    def close_inherited(self) -> None:
        """Closes the parent's files in a forked child, which would otherwise keep the parent's marker alive."""
        self._marker.lock.close()
        self._socket.close()

    def _open_port(self, client: Client) -> None:
        try:
            client.end("listening", port=self.ide.port or self.ide.listen())
        except (ImportError, RuntimeError) as error:
            client.end("refused", why=f"debugpy does not start in the pod ({error}); leave out --ide")

    def _serve(self) -> None:
        while True:
            try:
                with suppress(TimeoutError):
                    self._handle_request(Client(self._socket.accept()[0]))
                attached = self.attached
                is_shown = self.paused_thread or attached
                self._marker.show(self._pause | {"attached": attached} if is_shown else None)
            except OSError as error:  # Without this thread, the pause would never end.
                log.warning("The debugger will try again after %r", error)
                time.sleep(1)

    def _handle_request(self, client: Client) -> None:
        if client.request == "release":
            self.released = True
            self._disconnect_client("the attempt is ending, so the process goes on")
            self.ide.dismiss()
        elif client.request == "ide" and self.ide.attached:
            client.end("listening", port=self.ide.port)
        elif self.ide.attached:
            client.end("refused", why="an IDE is attached to this process; disconnect it first")
        elif client.request in ("pdb", "ide") and self.paused_thread:
            # The last one may be a dead connection that nobody has noticed.
            self._disconnect_client("another debugger has taken over")
            self._client = client
        else:
            client.hang_up()

    def _disconnect_client(self, why: str) -> None:
        if self._client:
            self._client.interrupt(why)
