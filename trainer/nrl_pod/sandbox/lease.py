"""Serves one client's requests. Each is a stream: a message and perhaps data, which are answered in the same form."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import shutil
import signal
import socket
from collections.abc import Coroutine
from typing import Any, NamedTuple

from . import commands, files, processes, tunnel
from .confinement import Limits
from .watchdog import Watchdog
from .wire import HEARTBEAT_SECONDS, Connection, Stream, StreamClosed

# Exposed ports get the same numbers in every sandbox, since a model may see them.
TUNNEL_PORTS = range(28100, 28108)
_TIMED_OUT = 124  # As from timeout(1).
_KILLED = 128 + signal.SIGKILL


class Setup(NamedTuple):
    """What is the same for all leases."""

    limits: Limits
    writable_folders: list[str]
    children: processes.Children
    niceness: int
    has_own_network: bool


class Lease:
    """The state of one lease. It ends with its connection."""

    def __init__(self, setup: Setup) -> None:
        self.connection = Connection(self._on_request, is_client=False)
        self.is_used = False  # Whether anything may have changed in the sandbox.
        self._setup = setup
        self._watchdog = Watchdog(setup.limits, setup.writable_folders, setup.children)
        self._environment = commands.base_environment()
        self._tasks: set[asyncio.Task[None]] = set()
        self._open_outputs: set[commands.Output] = set()
        self._listeners: dict[int, socket.socket] = {}  # By the client's port.
        self._open_requests = 0
        self._reported_excesses = 0
        self._error: BaseException | None = None

    async def serve(self, client: socket.socket) -> None:
        """Returns when the client has left and all processes have ended. The caller then closes `connection`."""
        await asyncio.get_running_loop().connect_accepted_socket(lambda: self.connection, client)
        for duty in (self._watchdog.watch_processes(), self._watchdog.watch_disk(), self._send_heartbeats()):
            self._start(duty)
        await self.connection.ended.wait()

        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)
        await self._setup.children.kill_all()
        for output in list(self._open_outputs):
            output.close()
        for listener in self._listeners.values():
            listener.close()
        if self._error:
            raise self._error

    def _start(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.ensure_future(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and task.exception():
            self._error = task.exception()
            self.connection.abort("the agent has failed")

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if self._open_requests:
                self.connection.send_heartbeat()

    def _on_request(self, stream: Stream) -> None:
        self._start(self._answer(stream))

    async def _answer(self, stream: Stream) -> None:
        operations: dict[str, Any] = {
            "run": self._run,
            "read": self._read,
            "write": self._write,
            "expose": self._expose,
            "reach": self._reach,
        }
        self._open_requests += 1
        try:
            with contextlib.suppress(StreamClosed):
                request = await stream.receive_message()
                operation = operations[request.pop("operation")]
                try:
                    await operation(stream, **request)
                except OSError as error:
                    await stream.send_message({"errno": error.errno or errno.EIO, "reason": error.strerror or ""})
                except (ValueError, RecursionError):  # From a path with a NUL, or with thousands of folders.
                    await stream.send_message({"errno": errno.EINVAL, "reason": os.strerror(errno.EINVAL)})
        finally:
            self._open_requests -= 1
            stream.close()

    async def _run(self, stream: Stream, command: str | list[str], seconds: float, env: dict[str, str]) -> None:
        self.is_used = True
        if isinstance(command, str):
            command = [shutil.which("bash", path="/bin:/usr/bin") or "/bin/sh", "-c", command]
        try:
            async with self._watchdog.enforcing:
                earlier_excesses = len(self._watchdog.excesses)
                pid, (stdin, *pipes) = commands.start(command, {**self._environment, **env}, self._setup.niceness)
        except OSError as error:  # Earlier programs have taken all processes or descriptors.
            note = f"cannot start the command: {error.strerror}"
            await _send_result(stream, commands.CANNOT_RUN, b"", b"", [note], timed_out=False)
            return
        exited = self._setup.children.exit_code(pid)
        self._watchdog.on_command_started()
        outputs = [commands.Output(pipe, self._setup.limits.output, self._open_outputs) for pipe in pipes]
        feeding = self._start(commands.feed(stream, stdin))
        feeding.add_done_callback(lambda _: os.close(stdin))

        await asyncio.wait([exited], timeout=seconds)
        timed_out = not exited.done()
        if timed_out:
            processes.kill_session(pid)
        exit_code = await exited
        feeding.cancel()
        stdout, stderr = (output.finish() for output in outputs)
        await self._watchdog.check_processes(processes.program_pids())
        await self._watchdog.check_disk()

        # An excess of background processes since the last command is told too, but leaves the exit code as it is.
        excesses = self._watchdog.excesses
        notes = list(dict.fromkeys(excesses[min(self._reported_excesses, earlier_excesses) :]))
        self._reported_excesses = len(excesses)
        if len(excesses) > earlier_excesses:
            exit_code = _KILLED
        if any(output.is_truncated for output in outputs):
            notes.append(f"the output exceeded {self._setup.limits.output} bytes, so its middle was left out")
        if timed_out:
            exit_code = _TIMED_OUT
            notes.append(f"the time limit of {seconds:g} s was exceeded, so the command was killed")
        await _send_result(stream, exit_code, stdout, stderr, notes, timed_out)

    async def _read(self, stream: Stream, path: str) -> None:
        await files.send_file(path, stream)

    async def _write(self, stream: Stream, path: str, size: int) -> None:
        self.is_used = True
        if not await self._watchdog.has_room_for(size - files.size_of(path)):
            raise OSError(errno.ENOSPC, "The file would exceed the sandbox's disk limit")
        await files.receive_file(path, stream, self._setup.writable_folders)

    async def _expose(self, stream: Stream, port: int) -> None:
        if port not in self._listeners:
            if len(self._listeners) == len(TUNNEL_PORTS):
                raise OSError(errno.EMFILE, f"At most {len(TUNNEL_PORTS)} ports can be exposed")
            usual_port = TUNNEL_PORTS[len(self._listeners)] if self._setup.has_own_network else 0
            try:
                listener = socket.create_server(("127.0.0.1", usual_port))
            except OSError:  # A program has taken it.
                listener = socket.create_server(("127.0.0.1", 0))
            listener.setblocking(False)
            self._listeners[port] = listener
            self._start(self._accept_tunnels(listener, port))
        await stream.send_message({"port": self._listeners[port].getsockname()[1]})

    async def _accept_tunnels(self, listener: socket.socket, port: int) -> None:
        free_slots = asyncio.Semaphore(tunnel.MAX_CONNECTIONS)
        while True:
            await free_slots.acquire()
            connection = await accept(listener)
            self._start(self._tunnel(connection, port)).add_done_callback(lambda _: free_slots.release())

    async def _tunnel(self, connection: socket.socket, port: int) -> None:
        try:
            stream = self.connection.open_stream()
            await stream.send_message({"port": port})
        except StreamClosed:
            connection.close()
            return
        await tunnel.relay(connection, stream)

    async def _reach(self, stream: Stream, address: str, port: int, seconds: float) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        try:
            with socket.socket(family) as probe:
                probe.setblocking(False)
                await asyncio.wait_for(asyncio.get_running_loop().sock_connect(probe, (address, port)), seconds)
            is_reached = True
        except (OSError, asyncio.TimeoutError):
            is_reached = False
        await stream.send_message({"reached": is_reached})


async def accept(listener: socket.socket) -> socket.socket:
    """Returns the next connection. It always lets other tasks run first, however many connections are waiting."""
    while True:
        await readable(listener)
        try:
            connection, _ = listener.accept()
        except OSError:  # The peer has left, or no descriptor is free.
            await asyncio.sleep(0.01)
        else:
            connection.setblocking(False)
            return connection


async def readable(source: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    is_readable = asyncio.Event()
    loop.add_reader(source.fileno(), is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(source.fileno())


async def _send_result(
    stream: Stream, exit_code: int, stdout: bytes, stderr: bytes, notes: list[str], timed_out: bool
) -> None:
    if notes and stderr and not stderr.endswith(b"\n"):
        stderr += b"\n"
    stderr += "".join(f"sandbox: {note}\n" for note in notes).encode()
    size = len(stdout) + len(stderr)
    await stream.send_message(
        {"exit_code": exit_code, "timed_out": timed_out, "stdout_size": len(stdout), "size": size}
    )
    await stream.send(stdout + stderr)
