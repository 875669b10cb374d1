"""Takes sandboxes from the run's pool for rewards. The public methods are those of the documented `sandbox`."""

import asyncio
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from nrl_api.spec.sandbox import SandboxPoolSpec
from nrl_trainer.data.table import column_key
from nrl_trainer.infrastructure import InfrastructureFault
from nrl_trainer.rewards.protocol import RewardInput, RewardResources
from nrl_trainer.sandboxes.protocol import CommandResult, Sandbox

Result = TypeVar("Result")


class RewardSandbox:
    """A leased sandbox. It remembers being lost, so that a reward which swallows the fault is replayed all the same."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._fault: InfrastructureFault | None = None

    @classmethod
    def acquire(cls, resources: RewardResources, settings: SandboxPoolSpec, scored: RewardInput) -> "RewardSandbox":
        """Waits for a clean sandbox, which has the image that the completion's row names."""
        assert resources.sandboxes, "a run with sandbox settings has a pool"
        images = (value for name, value in scored.columns.items() if _is_image_column(name, settings))
        return cls(resources.sandboxes.acquire(next(filter(None, images), None)))

    def __enter__(self) -> "RewardSandbox":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        fault = self._fault  # Closing gives a fault to any call that is still under way, which is no loss.
        self._sandbox.close()
        if fault and (error is None or isinstance(error, Exception)):
            raise fault

    def run(
        self,
        command: str | Sequence[str],
        stdin: str | bytes | None = None,
        timeout: float | None = None,
        *,
        env: Mapping[str, str] | None = None,
    ) -> CommandResult:
        with self._remembering_fault():
            return self._sandbox.run(command, stdin, timeout, env=env)

    def write(self, path: str, data: str | bytes) -> None:
        with self._remembering_fault():
            self._sandbox.write(path, data)

    def read(self, path: str) -> str:
        with self._remembering_fault():
            return self._sandbox.read(path)

    def read_bytes(self, path: str) -> bytes:
        with self._remembering_fault():
            return self._sandbox.read_bytes(path)

    @contextmanager
    def _remembering_fault(self) -> Iterator[None]:
        try:
            yield
        except InfrastructureFault as fault:
            self._fault = fault
            raise


class AsyncRewardSandbox:
    """The sandbox of an async function, which awaits each of `RewardSandbox`'s methods."""

    def __init__(self, blocking: RewardSandbox) -> None:
        self._blocking = blocking

    async def run(
        self,
        command: str | Sequence[str],
        stdin: str | bytes | None = None,
        timeout: float | None = None,  # noqa: ASYNC109 - it is the command's, and gives a result
        *,
        env: Mapping[str, str] | None = None,
    ) -> CommandResult:
        return await asyncio.wrap_future(in_thread(partial(self._blocking.run, command, stdin, timeout, env=env)))

    async def write(self, path: str, data: str | bytes) -> None:
        await asyncio.wrap_future(in_thread(partial(self._blocking.write, path, data)))

    async def read(self, path: str) -> str:
        return await asyncio.wrap_future(in_thread(partial(self._blocking.read, path)))

    async def read_bytes(self, path: str) -> bytes:
        return await asyncio.wrap_future(in_thread(partial(self._blocking.read_bytes, path)))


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


def _is_image_column(name: str, settings: SandboxPoolSpec) -> bool:
    return settings.image_column is not None and column_key(name) == column_key(settings.image_column)
