"""Starts one command, feeds its input, and collects its output."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import signal
from typing import NoReturn

from .confinement import TEMPORARY_FOLDER, WORKING_FOLDER
from .wire import CHUNK_BYTES, Stream, StreamClosed

CANNOT_RUN, NOT_FOUND = 126, 127  # As in a shell.

_MAX_PIPE_BYTES = 1 << 20
_MAX_DESCRIPTOR = 4096
_OMISSION = b"\n[...]\n"
_DEFAULT_VARIABLES = {
    "PATH": "/usr/local/bin:/usr/bin:/bin",
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",  # Sets then print in the same order when an episode is replayed.
    "OMP_NUM_THREADS": "1",  # Otherwise NumPy starts a thread for each of the node's cores.
}
_VARYING_VARIABLES = ("KUBERNETES_", "HOSTNAME", "LC_CTYPE")


def base_environment() -> dict[str, str]:
    """Returns the image's variables, without those that differ between pods."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_VARYING_VARIABLES)}
    return {**_DEFAULT_VARIABLES, **inherited, "HOME": TEMPORARY_FOLDER, "PWD": WORKING_FOLDER}


class Output:
    """Reads a pipe until its last writer is gone, and keeps the start and the end of what came before `finish`.

    It goes on reading after `finish`, since a background process would otherwise block or get SIGPIPE.
    """

    def __init__(self, pipe: int, max_bytes: int, open_outputs: set[Output]) -> None:
        self.is_truncated = False
        self._pipe = pipe
        self._max_bytes = max_bytes
        self._kept: bytearray | None = bytearray()
        self._open_outputs = open_outputs
        open_outputs.add(self)
        os.set_blocking(pipe, False)
        asyncio.get_running_loop().add_reader(pipe, self._read, CHUNK_BYTES)

    def finish(self) -> bytes:
        if self in self._open_outputs:
            self._read(_MAX_PIPE_BYTES)
        kept = self._kept or bytearray()
        self._kept = None
        self._truncate(kept)
        if self.is_truncated:
            middle = self._max_bytes // 2
            kept[middle : middle + len(_OMISSION)] = _OMISSION
        return bytes(kept)

    def close(self) -> None:
        self._open_outputs.remove(self)
        asyncio.get_running_loop().remove_reader(self._pipe)
        os.close(self._pipe)

    def _read(self, max_bytes: int) -> None:
        try:
            data = os.read(self._pipe, max_bytes)
        except BlockingIOError:
            return
        if not data:
            self.close()
        elif self._kept is not None:
            self._kept += data
            if len(self._kept) > 2 * self._max_bytes:
                self._truncate(self._kept)

    def _truncate(self, kept: bytearray) -> None:
        surplus = len(kept) - self._max_bytes
        if surplus > 0:
            middle = self._max_bytes // 2
            del kept[middle : middle + surplus]
            self.is_truncated = True


def start(arguments: list[str], environment: dict[str, str], niceness: int) -> tuple[int, list[int]]:
    """Starts a program in a session of its own. Returns its number, and our ends of its stdin, stdout and stderr.

    `subprocess` would wait for the exec, and so for ever if another program stopped the child before that.
    """
    with contextlib.ExitStack() as child_ends, contextlib.ExitStack() as our_ends:
        theirs, ours = [], []
        for is_input in (True, False, False):
            read_end, write_end = os.pipe()
            theirs.append(read_end if is_input else write_end)
            ours.append(write_end if is_input else read_end)
            child_ends.callback(os.close, theirs[-1])
            our_ends.callback(os.close, ours[-1])
        pid = os.fork()
        if not pid:
            _execute(arguments, environment, niceness, theirs)
        our_ends.pop_all()
    return pid, ours


def _execute(arguments: list[str], environment: dict[str, str], niceness: int, pipes: list[int]) -> NoReturn:
    exit_code = CANNOT_RUN
    try:
        os.setsid()
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        for number, pipe in enumerate(pipes):
            os.dup2(pipe, number)
        os.closerange(len(pipes), _MAX_DESCRIPTOR)
        for ignored in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(ignored, signal.SIG_DFL)
        os.nice(niceness)
        encoded = {_encode(name): _encode(value) for name, value in environment.items()}
        os.execvpe(_encode(arguments[0]), [_encode(argument) for argument in arguments], encoded)
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) == errno.ENOENT:
            exit_code = NOT_FOUND
        reason = getattr(error, "strerror", None) or error
        os.write(2, _encode(f"sandbox: cannot run {arguments[0][:200]}: {reason}\n"))
    finally:
        os._exit(exit_code)


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "replace")


async def feed(stream: Stream, pipe: int) -> None:
    """Copies the stream to a command's input, as far as the command reads it."""
    os.set_blocking(pipe, False)
    with contextlib.suppress(BrokenPipeError, StreamClosed):
        while data := await stream.receive():
            while data:
                try:
                    data = data[os.write(pipe, data) :]
                except BlockingIOError:
                    await _writable(pipe)


async def _writable(pipe: int) -> None:
    loop = asyncio.get_running_loop()
    is_writable = asyncio.Event()
    loop.add_writer(pipe, is_writable.set)
    try:
        await is_writable.wait()
    finally:
        loop.remove_writer(pipe)
