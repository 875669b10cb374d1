"""Lets async workflows and rewards await a sandbox, whose own methods block."""

import asyncio
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from nrl_trainer.sandboxes.protocol import CommandResult, SandboxAccess

Result = TypeVar("Result")


class AsyncSandbox:
    """A sandbox with awaitable methods. Each call has a thread of its own, so any number of them can wait at once."""

    def __init__(self, blocking: SandboxAccess) -> None:
        self._blocking = blocking

    async def run(
        self,
        command: str | Sequence[str],
        stdin: str | bytes | None = None,
        timeout: float | None = None,  # noqa: ASYNC109 - it is the command's, and gives a result
        *,
        env: Mapping[str, str] | None = None,
    ) -> CommandResult:
        return await await_in_thread(partial(self._blocking.run, command, stdin, timeout, env=env))

    async def write(self, path: str, data: str | bytes) -> None:
        await await_in_thread(partial(self._blocking.write, path, data))

    async def read(self, path: str) -> str:
        return await await_in_thread(partial(self._blocking.read, path))

    async def read_bytes(self, path: str) -> bytes:
        return await await_in_thread(partial(self._blocking.read_bytes, path))


def in_thread(function: Callable[[], Result]) -> Future[Result]:
    """Calls the function in a daemon thread. An executor's thread that waits for a sandbox would hold up an exit."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def call() -> None:
        try:
            future.set_result(function())
        except BaseException as error:  # noqa: BLE001 - the future raises it again
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


async def await_in_thread(function: Callable[[], Result]) -> Result:
    return await asyncio.wrap_future(in_thread(function))
