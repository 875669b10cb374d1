"""The client of a sandbox's agent, which `nrl_pod.sandbox` has the protocol of.

Callers block, while one thread for the whole process carries the requests and tunnels of all sandboxes. The agent is
not trusted: each answer is checked, and has a limit on its size and its time.
"""

import asyncio
import contextlib
import functools
import ipaddress
import math
import os
import socket
import threading
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, Self, TypeVar

from nrl_api.schema import quantity
from nrl_api.spec.sandbox import SandboxPoolSpec
from nrl_pod.sandbox import tunnel, wire
from nrl_trainer.infrastructure import InfrastructureFault
from nrl_trainer.sandboxes.protocol import CommandResult

T = TypeVar("T")

SILENCE_SECONDS = 5 * wire.HEARTBEAT_SECONDS
_GRACE_SECONDS = 120  # For an answer, beyond the command's own time. The agent may have many files to remove.
_CLOSE_SECONDS = 2
_MAX_MESSAGE_BYTES = 4096
_MAX_NOTES_BYTES = 4096
_MAX_TUNNELS = 4 * tunnel.MAX_CONNECTIONS

_loop_lock = threading.Lock()


class SandboxBusy(InfrastructureFault):
    """Another client has the sandbox's lease."""


def connect(
    host: str,
    port: int,
    settings: SandboxPoolSpec,
    *,
    key: str = "",
    timeout: float = 10,
    on_close: Callable[[], None] | None = None,
) -> "AgentSandbox":
    """Leases the sandbox whose agent listens at an address. If it is being reset, this waits up to `timeout`.

    Raises SandboxBusy if it is leased or has another `key`, and otherwise InfrastructureFault if it cannot be had.
    `on_close` is called once, at the end of the first `close`, by when the agent takes the next client.
    """
    name = f"the sandbox at {host}:{port}"
    try:
        connection = socket.create_connection((host, port), timeout)
    except OSError as error:
        raise InfrastructureFault(f"{name} cannot be reached: {error}") from None
    return lease(connection, name, settings, on_close, key)


def lease(
    connection: socket.socket,
    name: str,
    settings: SandboxPoolSpec,
    on_close: Callable[[], None] | None = None,
    key: str = "",
) -> "AgentSandbox":
    """Takes the lease of the agent at the other end of a connection, within the connection's time-out."""
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(connection)
        try:
            greeting = _receive(connection, len(wire.GREETING) + wire.CHALLENGE_BYTES)
            challenge = greeting.removeprefix(wire.GREETING)
            if not greeting:
                raise InfrastructureFault(f"{name} is lost: it closed the connection")
            if len(challenge) != wire.CHALLENGE_BYTES or challenge == greeting:
                raise InfrastructureFault(f"{name} does not speak this version's protocol")
            if challenge != wire.REFUSAL:
                connection.sendall(challenge + key.encode())
            if challenge == wire.REFUSAL or _receive(connection, len(wire.GRANTED)) != wire.GRANTED:
                raise SandboxBusy(f"{name} is leased to another client")
        except OSError as error:
            raise InfrastructureFault(f"{name} is lost: {error}") from None
        on_failure.pop_all()
    return AgentSandbox(connection, name, settings, on_close)


class AgentSandbox:
    """A leased sandbox. It is a `Sandbox`, and also a context manager that closes it."""

    def __init__(
        self, connection: socket.socket, name: str, settings: SandboxPoolSpec, on_close: Callable[[], None] | None
    ) -> None:
        self._name = name
        self._default_timeout = settings.timeout_seconds
        self._max_result_bytes = 2 * quantity.in_bytes(settings.max_output) + _MAX_NOTES_BYTES
        self._on_close = on_close
        self._close_lock = threading.Lock()
        self._is_closed = False
        self._exposed_ports: set[int] = set()
        self._tunnels: set[asyncio.Task[None]] = set()
        self._connection = wire.Connection(self._on_tunnel, is_client=True)
        with _loop_lock:
            self._loop = _event_loop(os.getpid())
        self._wait_for(self._loop.create_connection(lambda: self._connection, sock=connection))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(
        self,
        command: str | Sequence[str],
        stdin: str | bytes | None = None,
        timeout: float | None = None,
        *,
        env: Mapping[str, str] | None = None,
    ) -> CommandResult:
        seconds = self._default_timeout if timeout is None else float(timeout)
        if not 0 < seconds < math.inf:
            raise ValueError(f"timeout must be a positive number of seconds, and is {timeout}")
        if not isinstance(command, str):
            command = list(command)
            if not command:
                raise ValueError("command is an empty list; give a command line, or a program and its arguments")
            _require_text("command", *command)
        variables = dict(env or {})
        _require_text("env", *variables, *variables.values())

        request = {"operation": "run", "command": command, "seconds": seconds, "env": variables}
        answer, output = self._request(request, _to_bytes("stdin", stdin or b""), seconds, self._max_result_bytes)
        stdout_size = self._field(answer, "stdout_size", int)
        return CommandResult(
            exit_code=self._field(answer, "exit_code", int),
            stdout=output[:stdout_size].decode(errors="replace"),
            stderr=output[stdout_size:].decode(errors="replace"),
            timed_out=self._field(answer, "timed_out", bool),
        )

    def write(self, path: str, data: str | bytes) -> None:
        contents = _to_bytes("data", data)
        self._request({"operation": "write", "path": _path_text(path), "size": len(contents)}, contents)

    def read(self, path: str) -> str:
        return self.read_bytes(path).decode(errors="replace")

    def read_bytes(self, path: str) -> bytes:
        _, contents = self._request({"operation": "read", "path": _path_text(path)}, max_bytes=wire.MAX_FILE_BYTES)
        return contents

    def expose(self, port: int) -> int:
        _require_port(port)
        self._exposed_ports.add(port)
        answer, _ = self._request({"operation": "expose", "port": port})
        return self._field(answer, "port", int)

    def can_reach(self, address: str, port: int, timeout: float = 2) -> bool:
        """Whether a TCP connection from the sandbox to an IP address gets through. It leaves the sandbox unused."""
        _require_port(port)
        request = {"operation": "reach", "address": str(ipaddress.ip_address(address)), "port": port}
        answer, _ = self._request(request | {"seconds": float(timeout)}, seconds=timeout)
        return self._field(answer, "reached", bool)

    def close(self) -> None:
        with self._close_lock:
            if self._is_closed:
                return
            self._is_closed = True
            self._wait_for(self._close())
        if self._on_close:
            self._on_close()

    async def _close(self) -> None:
        self._connection.stop_sending()
        # The agent closes its half when all processes have ended.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._connection.ended.wait(), _CLOSE_SECONDS)
        self._connection.abort("it was closed")
        for task in self._tunnels:
            task.cancel()

    def _wait_for(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _request(
        self, request: dict[str, Any], data: bytes = b"", seconds: float = 0, max_bytes: int = 0
    ) -> tuple[dict[str, Any], bytes]:
        """Returns the agent's answer, and the at most `max_bytes` of data that follow it."""
        try:
            answer, contents = self._wait_for(self._supervised(self._exchange(request, data, max_bytes), seconds))
        except wire.StreamClosed as error:
            raise self._fault(str(error)) from None
        if "errno" in answer:
            raise OSError(self._field(answer, "errno", int), self._field(answer, "reason", str), request.get("path"))
        return answer, contents

    async def _exchange(self, request: dict[str, Any], data: bytes, max_bytes: int) -> tuple[dict[str, Any], bytes]:
        stream = self._connection.open_stream()
        try:
            # The agent may answer early, as when a command ends without reading its input.
            with contextlib.suppress(wire.StreamClosed):
                await stream.send_message(request)
                await stream.send(data)
                stream.end()
            answer = await stream.receive_message(_MAX_MESSAGE_BYTES)
            size = answer.get("size", 0)
            if type(size) is not int or not 0 <= size <= max_bytes:
                raise wire.StreamClosed("an answer is too long")
            return answer, await stream.receive_exactly(size)
        finally:
            stream.close()

    async def _supervised(self, exchange: Coroutine[Any, Any, T], seconds: float) -> T:
        """Gives up the connection if the agent falls silent or does not answer.

        It counts its own waits and not the clock's time, so that a pause of this process is not the agent's fault.
        """
        task = asyncio.ensure_future(exchange)
        waited_seconds = silent_seconds = 0.0
        while not task.done():
            if silent_seconds >= SILENCE_SECONDS:
                self._connection.abort(f"it has been silent for {SILENCE_SECONDS} s")
            elif waited_seconds > seconds + _GRACE_SECONDS:
                self._connection.abort("it does not answer")
            received_bytes = self._connection.received_bytes
            await asyncio.wait([task], timeout=wire.HEARTBEAT_SECONDS)
            waited_seconds += wire.HEARTBEAT_SECONDS
            is_silent = self._connection.received_bytes == received_bytes
            silent_seconds = silent_seconds + wire.HEARTBEAT_SECONDS if is_silent else 0
        return task.result()

    def _field(self, answer: dict[str, Any], name: str, kind: type[T]) -> T:
        value = answer.get(name)
        if not isinstance(value, kind):
            raise self._fault(f"its answer has no valid {name}")
        return value

    def _fault(self, reason: str) -> InfrastructureFault:
        if self._is_closed:
            return InfrastructureFault(f"{self._name} was closed")
        if self._connection.ended.is_set():
            reason = self._connection.end_reason
        self._loop.call_soon_threadsafe(self._connection.abort, reason)
        return InfrastructureFault(f"{self._name} is lost: {reason}")

    def _on_tunnel(self, stream: wire.Stream) -> None:
        if len(self._tunnels) >= _MAX_TUNNELS or self._is_closed:
            stream.close()
            return
        task = asyncio.ensure_future(self._serve_tunnel(stream))
        self._tunnels.add(task)
        task.add_done_callback(self._tunnels.discard)

    async def _serve_tunnel(self, stream: wire.Stream) -> None:
        with contextlib.closing(stream), contextlib.suppress(OSError, wire.StreamClosed):
            port = (await stream.receive_message(_MAX_MESSAGE_BYTES)).get("port")
            if type(port) is not int or port not in self._exposed_ports:
                return
            await tunnel.relay(await self._connect_locally(port), stream)

    async def _connect_locally(self, port: int) -> socket.socket:
        try:
            with contextlib.ExitStack() as on_failure:
                connection = on_failure.enter_context(socket.socket())
                connection.setblocking(False)
                await self._loop.sock_connect(connection, ("127.0.0.1", port))
                on_failure.pop_all()
        except OSError as error:
            # A program must not be scored on a connection that this process had no descriptor or port for.
            if not isinstance(error, ConnectionError):
                self._connection.abort(f"its tunnel failed: {error}")
            raise
        return connection


@functools.cache
def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    """Returns a process's loop. It is cached by `pid`, since a forked process lacks its parent's thread."""
    loop = asyncio.SelectorEventLoop()
    threading.Thread(target=loop.run_forever, name="sandboxes", daemon=True).start()
    return loop


def _receive(connection: socket.socket, size: int) -> bytes:
    """Returns `size` bytes, or fewer if the connection ends."""
    data = b""
    while len(data) < size and (chunk := connection.recv(size - len(data))):
        data += chunk
    return data


def _to_bytes(name: str, data: str | bytes) -> bytes:
    if isinstance(data, str):
        return data.encode(errors="replace")
    if not isinstance(data, bytes | bytearray):
        raise TypeError(f"{name} must be text or bytes, and is a {type(data).__name__}")
    return bytes(data)


def _path_text(path: str) -> str:
    text = os.fspath(path)
    _require_text("path", text)
    return text


def _require_text(name: str, *values: object) -> None:
    for value in values:
        if not isinstance(value, str):
            raise TypeError(f"{name} must hold only text, and has {value!r}")


def _require_port(port: int) -> None:
    if type(port) is not int or not 0 < port < 65536:
        raise ValueError(f"port must be a number from 1 to 65535, and is {port!r}")
