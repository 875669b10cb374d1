"""Joins a TCP connection to a stream of the lease. The agent and the client each do so at their end of a tunnel."""

from __future__ import annotations

import asyncio
import contextlib
import socket

from .wire import CHUNK_BYTES, Stream, StreamClosed

MAX_CONNECTIONS = 64  # For each exposed port. Further ones wait in its queue.
_DELIVERY_SECONDS = 30


async def relay(connection: socket.socket, stream: Stream) -> None:
    """Copies both ways until both have ended or the stream is closed, and then closes the connection."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    reader, writer = await asyncio.open_connection(sock=connection, limit=CHUNK_BYTES)
    outgoing = asyncio.ensure_future(_copy_to_stream(reader, stream))
    incoming = asyncio.ensure_future(_copy_from_stream(stream, writer))
    both = asyncio.ensure_future(asyncio.wait([outgoing, incoming]))
    closed = asyncio.ensure_future(stream.closed.wait())
    try:
        await asyncio.wait([both, closed], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([incoming], timeout=_DELIVERY_SECONDS)  # For what was sent before the stream was closed.
    finally:
        for task in (outgoing, incoming, both, closed):
            task.cancel()
        stream.close()
        writer.transport.abort()


async def _copy_to_stream(reader: asyncio.StreamReader, stream: Stream) -> None:
    try:
        while data := await reader.read(CHUNK_BYTES):
            await stream.send(data)
        stream.end()
    except (OSError, StreamClosed):
        stream.close()


async def _copy_from_stream(stream: Stream, writer: asyncio.StreamWriter) -> None:
    writer.transport.set_write_buffer_limits(0)  # So `drain` leaves nothing for `abort` to drop.
    with contextlib.suppress(OSError, StreamClosed):
        while data := await stream.receive():
            writer.write(data)
            await writer.drain()
        writer.write_eof()
        return
    stream.close()
