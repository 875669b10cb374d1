"""Starts a program under a small process that ends all of the program's descendants when it ends.

    runner ── socket ── reaper ── program ── its children

The reaper has a session of its own, and orphans become its children. So it finds a daemon that the program has started,
and it also cleans up after a runner that was killed, whose end of the socket then closes. Three lines of JSON go over
the socket: the command, why it could not be started or null, and its exit code.
"""

import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from nrl_pod import processes

_PR_SET_CHILD_SUBREAPER = 36
_START = (
    "import sys; sys.path.insert(0, sys.argv[1]); from nrl_pod.entrypoint.reaper import main; main(int(sys.argv[2]))"
)


class ReapedProgram:
    """The runner's handle on the program.

    Once `poll` gives an exit code, nothing that it started is left in the pod.
    """

    def __init__(self, command: Sequence[str], folder: Path | None, environment: Mapping[str, str]) -> None:
        """Raises `OSError` if the command cannot be run. `environment` holds `processes.MARK`."""
        self.returncode: int | None = None
        self._mark = environment[processes.MARK]
        self._socket, reaper_socket = socket.socketpair()
        with reaper_socket:
            self._reaper = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _START, str(Path(__file__).parents[2]), str(reaper_socket.fileno())],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[reaper_socket.fileno()],
                start_new_session=True,
            )
        self._lines = self._socket.makefile("rb")
        _send(self._socket, list(command))
        if failure := json.loads(self._lines.readline() or "null"):
            self.kill()
            raise OSError(*failure)

    def poll(self) -> int | None:
        """Returns the program's exit code, or None while it runs."""
        if self.returncode is None and self._reaper.poll() is not None:
            with self._socket, self._lines:
                line = self._lines.readline()
            if not line:  # The reaper itself was killed.
                processes.end_marked(self._mark)
            self.returncode = json.loads(line) if line else self._reaper.returncode
        return self.returncode

    def terminate(self) -> None:
        """Sends SIGTERM to the program alone, so that it can still use its children to save."""
        self._reaper.terminate()

    def kill(self) -> int:
        """Kills the program and all that it has started, and returns its exit code."""
        if self.returncode is None:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
            self._reaper.wait()
        code = self.poll()
        assert code is not None
        return code


def main(descriptor: int) -> None:
    """Runs as the reaper. `descriptor` is its end of the socket."""
    connection = socket.socket(fileno=descriptor)
    lines = connection.makefile("rb")
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        program = subprocess.Popen(json.loads(lines.readline()), start_new_session=True)
    except OSError as error:
        _send(connection, [error.errno, error.strerror])
        return
    signal.signal(signal.SIGTERM, lambda *_: os.kill(program.pid, signal.SIGTERM))
    _send(connection, None)
    threading.Thread(target=_kill_at_end_of, args=(lines, program.pid), daemon=True).start()
    pid, wait_status = os.wait()
    while pid != program.pid:  # That was an orphan.
        pid, wait_status = os.wait()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _kill_group(program.pid)
    processes.end_descendants()
    processes.end_marked(os.environ[processes.MARK])  # What its Ray tasks have started on this machine.
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    _send(connection, os.waitstatus_to_exitcode(wait_status))
    os._exit(0)  # Python would wait for the thread's lock on `lines`.


def _kill_at_end_of(lines: IO[bytes], leader: int) -> None:
    """Kills the program's group once the runner has closed its end of the socket, or has died."""
    with suppress(OSError):
        lines.read()
    _kill_group(leader)


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _send(connection: socket.socket, value: object) -> None:
    with suppress(OSError):  # The other side is gone, which the reader finds out.
        connection.sendall(json.dumps(value).encode() + b"\n")
