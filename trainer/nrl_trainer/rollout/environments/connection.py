"""Opens connections to an environment's server. `nrl_pod.environments.gateway` describes how each begins."""

import asyncio
import json
import socket
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager
from dataclasses import asdict
from pathlib import Path
from urllib.parse import urlsplit

from nrl_api.errors import UserError, one_line
from nrl_api.schema.base import Json
from nrl_api.spec.data import ENVIRONMENT_TASKS
from nrl_api.spec.environment_servers import KEY_VARIABLE, EnvironmentServer
from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.storage import fs
from nrl_pod.environments.settings import MAX_MESSAGE_BYTES, ServerSettings
from nrl_trainer.infrastructure import InfrastructureFault

UNIX_PREFIX = "unix:"
_CONNECT_SECONDS = 30
_START_SECONDS = 1800
_UPLOAD_CHUNK_BYTES = 2**24
_FIELDS = ("name", "args", "image", "renderer")  # Those with which a server's error may begin.
# A node that dies closes no connection. These notice it within a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 4}

Waiting = Callable[[], AbstractContextManager[object]]  # Marks a time that is not the episode's own.


class EnvironmentFailure(Exception):
    """The environment's own code has failed. That is an error of the episode, and never a reward."""


class MessageStream:
    """A connection that carries lines of JSON."""

    def __init__(self, client: "ServerClient", reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._client = client
        self._reader = reader
        self._writer = writer

    async def send(self, message: Json) -> None:
        with self._client.noticing_loss():
            self._writer.write(json.dumps(message).encode() + b"\n")
            await self._writer.drain()

    async def receive(self) -> Json:
        """Returns the next message, and raises the error that one holds."""
        with self._client.noticing_loss():
            line = await self._reader.readuntil()
        message: Json = json.loads(line)
        if "error" in message:
            raise EnvironmentFailure(one_line(str(message["error"]), 2000))
        return message


class ServerClient:
    """Reaches one server, and sends it its code when it has none. `variables` are read at each connection."""

    def __init__(self, server: EnvironmentServer, spec: TrainingSpec, variables: Mapping[str, str]) -> None:
        self._server = server
        self._settings = _settings(server, spec)
        self._variables = variables

    @property
    def host(self) -> str:
        """The server's name in a request's `Host` header."""
        return urlsplit(self._variables[self._server.variable]).netloc or "localhost"

    @contextmanager
    def noticing_loss(self, *more_errors: type[Exception]) -> Iterator[None]:
        """Turns the errors of a broken connection into a fault, for which the episode is replayed."""
        errors: tuple[type[Exception], ...] = (OSError, EOFError, *more_errors)
        try:
            yield
        except errors as error:
            reason = one_line(f"{type(error).__name__}: {error}", 200)
            raise InfrastructureFault(f"the server of spec.{self._server.fields[0]} was lost ({reason})") from None

    async def connect(self, waiting: Waiting) -> socket.socket:
        """Returns a connection to the library's server."""
        with self.noticing_loss(), ExitStack() as on_failure:
            async with asyncio.timeout(_CONNECT_SECONDS):
                connection = on_failure.enter_context(await _open(self._variables[self._server.variable]))
            if self._settings:
                async with asyncio.timeout(_START_SECONDS):
                    await self._pass_gateway(connection, self._settings, waiting)
            on_failure.pop_all()
        return connection

    @asynccontextmanager
    async def messages(self, waiting: Waiting) -> AsyncIterator[MessageStream]:
        reader, writer = await asyncio.open_connection(sock=await self.connect(waiting), limit=MAX_MESSAGE_BYTES)
        try:
            yield MessageStream(self, reader, writer)
        finally:
            writer.close()

    async def _pass_gateway(self, connection: socket.socket, settings: ServerSettings, waiting: Waiting) -> None:
        locations: dict[str, str] = json.loads(self._variables[archives_variable(self._server)])
        hello = {"key": self._variables[KEY_VARIABLE], "settings": asdict(settings), "archives": locations}
        await _send_line(connection, hello)
        pending = bytearray()
        with ExitStack() as stack:
            while (reply := await _receive_line(connection, pending))["status"] != "ready":
                if reply["status"] == "starting":
                    stack.enter_context(waiting())
                elif reply["status"] == "send":
                    await _upload(connection, fs.to_path(locations[reply["archive"]]))
                else:
                    raise UserError(self._start_error(reply["error"]))

    def _start_error(self, error: str) -> str:
        field = f"spec.{self._server.fields[0]}"
        return one_line(f"{field}.{error}" if error.startswith(_FIELDS) else f"{field}: cannot start: {error}")


def archives_variable(server: EnvironmentServer) -> str:
    """Returns the variable that holds the locations of the server's archives, by their names."""
    return f"{server.variable.removesuffix('URL')}ARCHIVES"


def _settings(server: EnvironmentServer, spec: TrainingSpec) -> ServerSettings | None:
    """Returns None for an image that starts its own server, and so has no gateway."""
    environment = server.environment
    if not environment.name:
        return None
    row_ends = [
        data_set.row_numbers.stop
        for field, data_set in spec.data.sets.items()
        if data_set.path == ENVIRONMENT_TASKS and spec.workflow_field(field) in server.fields
    ]
    return ServerSettings(
        kind=environment.kind,
        name=environment.name,
        args={} if environment.kind == "openenv" else environment.args or {},
        allow_egress=environment.allow_egress,
        num_tasks=max(row_ends, default=0),
        has_sandboxes=spec.sandbox_pool is not None,
        renderer=environment.renderer,
        template_args=spec.data.template_args,
    )


async def _open(address: str) -> socket.socket:
    loop = asyncio.get_running_loop()
    target: object
    if address.startswith(UNIX_PREFIX):
        connection = socket.socket(socket.AF_UNIX)
        target = address.removeprefix(UNIX_PREFIX)
    else:
        url = urlsplit(address)
        (family, _, _, _, target), *_ = await loop.getaddrinfo(url.hostname, url.port or 80, type=socket.SOCK_STREAM)
        connection = socket.socket(family)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            if hasattr(socket, option):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    connection.setblocking(False)
    try:
        await loop.sock_connect(connection, target)
    except BaseException:
        connection.close()
        raise
    return connection


async def _send_line(connection: socket.socket, message: Json) -> None:
    await asyncio.get_running_loop().sock_sendall(connection, json.dumps(message).encode() + b"\n")


async def _receive_line(connection: socket.socket, pending: bytearray) -> Json:
    """Keeps in `pending` what it reads past the line. No server speaks first, so nothing follows the gateway's last."""
    while b"\n" not in pending:
        chunk = await asyncio.get_running_loop().sock_recv(connection, 2**16)
        if not chunk or len(pending) > MAX_MESSAGE_BYTES:
            raise EOFError("it closed the connection")
        pending += chunk
    line, _, pending[:] = pending.partition(b"\n")
    message: Json = json.loads(line)
    return message


async def _upload(connection: socket.socket, file: Path) -> None:
    size = await asyncio.to_thread(fs.size, file)
    if size is None:
        raise UserError(f"{file} has been removed; resume the run to make it again")
    await _send_line(connection, {"size": size})
    for offset in range(0, size, _UPLOAD_CHUNK_BYTES):
        chunk = await asyncio.to_thread(fs.read_range, file, offset, min(_UPLOAD_CHUNK_BYTES, size - offset))
        await asyncio.get_running_loop().sock_sendall(connection, chunk)
