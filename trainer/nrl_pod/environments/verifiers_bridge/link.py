"""The connection of one episode, over which the bridge calls the episode worker that opened it."""

import asyncio
import json
from contextvars import ContextVar
from itertools import count
from typing import Any

Message = dict[str, Any]


class WorkerError(Exception):
    """The worker could not do what it was asked, such as to read a file that is missing."""


class WorkerLink:
    """Sends `{id, call, ...}`, and gets `{id, result}` or `{id, error}`. Each is a line of JSON."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.has_used_sandbox = False
        self._reader = reader
        self._writer = writer
        self._ids = count()
        self._replies: dict[int, asyncio.Future[Message]] = {}

    async def call(self, name: str, **arguments: Any) -> Any:
        call_id = next(self._ids)
        self._replies[call_id] = asyncio.get_running_loop().create_future()
        try:
            await self.send({"id": call_id, "call": name, **arguments})
            reply = await self._replies[call_id]
        finally:
            del self._replies[call_id]
        if "error" in reply:
            raise WorkerError(reply["error"])
        return reply["result"]

    async def send(self, message: Message) -> None:
        self._writer.write(json.dumps(message).encode() + b"\n")
        await self._writer.drain()

    async def receive_replies(self) -> None:
        """Returns once the worker has closed the connection. Calls that still wait then fail."""
        try:
            while line := await self._reader.readline():
                reply = json.loads(line)
                if (future := self._replies.get(reply["id"])) and not future.done():
                    future.set_result(reply)
        finally:
            self._writer.close()
            for future in self._replies.values():
                if not future.done():
                    future.set_result({"error": "the episode has ended"})


CURRENT_LINK: ContextVar[WorkerLink] = ContextVar("link")
