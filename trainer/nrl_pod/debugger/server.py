"""Where a process waits for a debugger. It has one from its first pause on, with a thread that answers the socket."""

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
_LOOK_SECONDS = 0.05


class DebugServer:
    def __init__(self, folder: Path) -> None:
        self.ide = Ide()
        self.released = False
        self.skipped: set[str] = set()  # Places of breakpoints.
        self.paused_thread: int | None = None
        self._turn = threading.Lock()
        self._pause: markers.Pause = {}
        self._client: Client | None = None
        self._marker = markers.Marker(folder)
        path = markers.socket_path(folder, os.getpid())
        path.unlink(missing_ok=True)
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(str(path))
        path.chmod(0o600)
        self._socket.listen()
        self._socket.settimeout(_LOOK_SECONDS)
        start_unstoppable(self._serve, "debugger")

    @contextmanager
    def paused(self, who: str, where: str, exception: str | None) -> Iterator[None]:
        """One thread at a time."""
        with self._turn:
            self._pause = {"who": who, "where": where, "exception": exception, "pid": os.getpid()}
            self.paused_thread = threading.get_ident()
            try:
                yield
            finally:
                self.paused_thread = None

    def wait(self) -> Client | Ide | None:
        """For whoever is to debug this thread. None means that it must go on."""
        while not self.released:
            if self.ide.attached:
                return self.ide
            if (client := self._client) and client.present:
                if client.request == "pdb":
                    return client
                self._open_port(client)
            time.sleep(_LOOK_SECONDS)
        return None

    @property
    def attached(self) -> bool:
        return self.ide.attached or bool(self._client and self._client.present)

    def forsake(self) -> None:
        """In a forked child, which would keep its parent's marker alive."""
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
                    self._answer(Client(self._socket.accept()[0]))
                attached = self.attached
                self._marker.show(self._pause | {"attached": attached} if self.paused_thread or attached else None)
            except OSError as error:  # Without this thread, the pause would never end.
                log.warning("The debugger will try again after %r", error)
                time.sleep(1)

    def _answer(self, client: Client) -> None:
        if client.request == "release":
            self.released = True
            self._dismiss("the attempt is ending, so the process goes on")
            self.ide.dismiss()
        elif client.request == "ide" and self.ide.attached:
            client.end("listening", port=self.ide.port)
        elif self.ide.attached:
            client.end("refused", why="an IDE is attached to this process; disconnect it first")
        elif client.request in ("pdb", "ide") and self.paused_thread:
            # The last one may be a dead connection that nobody has noticed.
            self._dismiss("another debugger has taken over")
            self._client = client
        else:
            client.hang_up()

    def _dismiss(self, why: str) -> None:
        if self._client:
            self._client.interrupt(why)
