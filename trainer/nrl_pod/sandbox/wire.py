"""The protocol between the agent and its client, which both use this module.

The agent greets with GREETING and a random challenge, or with GREETING and REFUSAL while it is leased. The client
sends the challenge back, and the agent answers GRANTED or closes the connection. So neither a readiness probe nor a
connection that a program left in the port's queue can take a lease. An agent that has KEY_VARIABLE demands its value
after the challenge, so a client never leases another pod that has been given the address of the one it means.

After that, frames carry any number of byte streams in both directions. The client opens one for each request, and
the agent one for each connection to an exposed port. A stream's receiver grants credit as it consumes data, so a slow
stream holds up no other, and what a peer can make us store is bounded.
"""

from __future__ import annotations

import asyncio
import itertools
import json
import struct
from collections.abc import Callable
from typing import Any, cast

GREETING = b"nrl sandbox 1\n"
CHALLENGE_BYTES = 16
REFUSAL = bytes(CHALLENGE_BYTES)
GRANTED = b"+"
KEY_VARIABLE = "NRL_SANDBOX_KEY"
READY = b"\0ready"  # What an agent tells a bubblewrap pool when it can take a connection.
HEARTBEAT_SECONDS = 2
MAX_FILE_BYTES = 64 << 20
CHUNK_BYTES = 64 << 10

_WINDOW_BYTES = 2 * CHUNK_BYTES
_MAX_UNSENT_BYTES = 64 << 20
_HEADER = struct.Struct("!BII")  # The frame's kind, its stream, and the length of its data or the credit.
_LENGTH = struct.Struct("!I")
_OPEN, _DATA, _CREDIT, _END, _CLOSE, _HEARTBEAT = range(1, 7)


class StreamClosed(Exception):
    """The peer closed the stream early, sent something malformed on it, or is gone."""


class Stream:
    """A byte stream in both directions. One task may send on it while another receives."""

    def __init__(self, connection: Connection, number: int) -> None:
        self._connection = connection
        self._number = number
        self._received = bytearray()
        self._credit = _WINDOW_BYTES
        self._consumed_bytes = 0
        self._has_ended = False
        self._can_receive = asyncio.Event()
        self._can_send = asyncio.Event()
        self.closed = asyncio.Event()

    async def send(self, data: bytes | bytearray) -> None:
        position = 0
        while position < len(data):
            if self.closed.is_set():
                raise StreamClosed("the stream is closed")
            if not self._credit:
                self._can_send.clear()
                await self._can_send.wait()
                continue
            chunk = data[position : position + min(self._credit, CHUNK_BYTES)]
            self._connection.send_frame(_DATA, self._number, len(chunk), bytes(chunk))
            self._credit -= len(chunk)
            position += len(chunk)

    async def receive(self, max_bytes: int = CHUNK_BYTES) -> bytes:
        """Returns the next bytes, or none once the peer has called `end`."""
        while not self._received:
            if self._has_ended:
                return b""
            if self.closed.is_set():
                raise StreamClosed("the stream is closed")
            self._can_receive.clear()
            await self._can_receive.wait()
        data = bytes(self._received[:max_bytes])
        del self._received[:max_bytes]
        self._consumed_bytes += len(data)
        if self._consumed_bytes >= CHUNK_BYTES:
            self._connection.send_frame(_CREDIT, self._number, self._consumed_bytes)
            self._consumed_bytes = 0
        return data

    async def receive_exactly(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            chunk = await self.receive(size - len(data))
            if not chunk:
                raise StreamClosed("the stream ended early")
            data += chunk
        return bytes(data)

    async def send_message(self, message: dict[str, Any]) -> None:
        text = json.dumps(message).encode()
        await self.send(_LENGTH.pack(len(text)) + text)

    async def receive_message(self, max_bytes: int | None = None) -> dict[str, Any]:
        (size,) = _LENGTH.unpack(await self.receive_exactly(_LENGTH.size))
        if max_bytes is not None and size > max_bytes:
            raise StreamClosed("a message is too long")
        try:
            message = json.loads(await self.receive_exactly(size))
        except (ValueError, RecursionError):
            message = None
        if not isinstance(message, dict):
            raise StreamClosed("a message is no JSON object")
        return message

    def end(self) -> None:
        """Tells the peer that nothing more is sent."""
        self._connection.send_frame(_END, self._number)

    def close(self) -> None:
        """Gives up the stream. The peer can still receive what was sent."""
        if self._connection.streams.pop(self._number, None):
            self._connection.send_frame(_CLOSE, self._number)
        self.on_close()

    def on_close(self) -> None:
        self.closed.set()
        self._can_receive.set()
        self._can_send.set()

    def on_frame(self, kind: int, count: int, data: bytes) -> bool:
        """Takes in one of the peer's frames, and returns whether the peer has kept to the window."""
        if kind == _CREDIT:
            self._credit += count
            self._can_send.set()
        else:
            self._received += data
            self._has_ended = self._has_ended or kind == _END
            self._can_receive.set()
        return len(self._received) <= _WINDOW_BYTES and self._credit <= _WINDOW_BYTES


class Connection(asyncio.Protocol):
    """One end of a lease's connection. `on_stream` is called with each stream that the peer opens."""

    _transport: asyncio.Transport

    def __init__(self, on_stream: Callable[[Stream], None], *, is_client: bool) -> None:
        self.streams: dict[int, Stream] = {}
        self.received_bytes = 0
        self.ended = asyncio.Event()  # Set when the peer will send nothing more.
        self.end_reason = "it closed the connection"
        self._on_stream = on_stream
        self._parity = int(is_client)
        self._numbers = itertools.count(self._parity, 2)
        self._unparsed = bytearray()
        self._is_sending = True

    def open_stream(self) -> Stream:
        if self.ended.is_set() or not self._is_sending:
            raise StreamClosed(self.end_reason)
        number = next(self._numbers)
        self.streams[number] = Stream(self, number)
        self.send_frame(_OPEN, number)
        return self.streams[number]

    def send_frame(self, kind: int, number: int, count: int = 0, data: bytes = b"") -> None:
        if not self._is_sending or self._transport.is_closing():
            return
        self._transport.write(_HEADER.pack(kind, number, count) + data)
        if self._transport.get_write_buffer_size() > _MAX_UNSENT_BYTES:
            self.abort("it reads nothing")

    def send_heartbeat(self) -> None:
        self.send_frame(_HEARTBEAT, 0)

    def stop_sending(self) -> None:
        """Closes all streams and our half of the connection, which ends the lease."""
        self._is_sending = False
        self._close_streams()
        try:
            self._transport.write_eof()
        except OSError as error:
            self.abort(str(error))

    def abort(self, reason: str) -> None:
        if not self.ended.is_set():
            self.end_reason = reason
        self._transport.abort()
        self.eof_received()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def eof_received(self) -> bool:
        self.ended.set()
        self._close_streams()
        return True  # The agent closes its half only when the lease's processes are gone.

    def connection_lost(self, exc: Exception | None) -> None:
        if exc and not self.ended.is_set():
            self.end_reason = str(exc)
        self.eof_received()

    def data_received(self, data: bytes) -> None:
        self.received_bytes += len(data)
        self._unparsed += data
        while len(self._unparsed) >= _HEADER.size and not self.ended.is_set():
            kind, number, count = _HEADER.unpack_from(self._unparsed)
            size = _HEADER.size + (count if kind == _DATA else 0)
            is_valid = _OPEN <= kind <= _HEARTBEAT and count <= _WINDOW_BYTES
            if is_valid and len(self._unparsed) < size:
                return
            if not is_valid or not self._dispatch(kind, number, count, bytes(self._unparsed[_HEADER.size : size])):
                self.abort("it sent a malformed frame")
            del self._unparsed[:size]

    def _dispatch(self, kind: int, number: int, count: int, data: bytes) -> bool:
        """Acts on a frame, and returns whether it is allowed. One for a stream that we have closed is dropped."""
        if kind == _OPEN:
            if number % 2 == self._parity or number in self.streams:
                return False
            self.streams[number] = Stream(self, number)
            self._on_stream(self.streams[number])
        elif kind == _CLOSE and number in self.streams:
            self.streams.pop(number).on_close()
        elif kind != _HEARTBEAT and number in self.streams:
            return self.streams[number].on_frame(kind, count, data)
        return True

    def _close_streams(self) -> None:
        while self.streams:
            self.streams.popitem()[1].on_close()
