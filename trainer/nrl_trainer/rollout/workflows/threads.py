"""Where users' code runs. All threads are daemons, so that one that hangs does not keep the process."""

import asyncio
import ctypes
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nrl_trainer.infrastructure import InfrastructureFault
from nrl_trainer.rollout.workflows.request_queue import EpisodeAborted


@dataclass(frozen=True)
class RunningCall:
    """A call of the user's code that has been started."""

    outcome: Future[Any]
    stack: Callable[[], list[traceback.FrameSummary]]  # Returns where it is now.
    interrupt: Callable[[], object]


def run_in_thread(function: Callable[[], Any]) -> RunningCall:
    """Starts the function in a new thread."""
    outcome = _new_outcome()

    def run() -> None:
        with suppress(EpisodeAborted):  # It may come when the function has just ended.
            try:
                outcome.set_result(function())
            except BaseException as error:  # noqa: BLE001 - whoever waits for the outcome gets it
                outcome.set_exception(_as_exception(error))

    def stack() -> list[traceback.FrameSummary]:
        frame = sys._current_frames().get(thread.ident or 0)
        return traceback.extract_stack(frame) if frame else []

    def interrupt() -> None:
        """Raises at the thread's next line of Python, or an endless loop would slow the worker for good."""
        if not outcome.done():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread.ident or 0), ctypes.py_object(EpisodeAborted)
            )

    thread = threading.Thread(target=run, name="workflow", daemon=True)
    thread.start()
    return RunningCall(outcome, stack, interrupt)


class EventLoopThread:
    """An event loop in a thread of its own."""

    def __init__(self, name: str) -> None:
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def start(self, function: Callable[[], Awaitable[Any]]) -> RunningCall:
        outcome = _new_outcome()

        async def run() -> None:
            try:
                outcome.set_result(await function())
            except BaseException as error:  # noqa: BLE001 - whoever waits for the outcome gets it
                outcome.set_exception(_as_exception(error))

        coroutine = run()
        task = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        return RunningCall(outcome, lambda: _coroutine_stack(coroutine), task.cancel)

    def close(self) -> None:
        """Cancels all tasks and stops the loop, without waiting for them to clean up."""
        asyncio.run_coroutine_threadsafe(self._end(), self._loop)

    def _serve(self) -> None:
        self._loop.run_forever()
        self._loop.close()

    async def _end(self) -> None:
        other_tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in other_tasks:
            task.cancel()
        await asyncio.gather(*other_tasks, return_exceptions=True)
        self._loop.stop()


def _new_outcome() -> Future[Any]:
    outcome: Future[Any] = Future()
    outcome.set_running_or_notify_cancel()  # So that it can always be set.
    return outcome


def _as_exception(error: BaseException) -> Exception | InfrastructureFault:
    """Wraps an error such as SystemExit, which must end only the user's function."""
    if isinstance(error, Exception | InfrastructureFault) and not isinstance(error, StopIteration):
        return error
    wrapped = RuntimeError(f"it raised {error!r}")
    wrapped.__cause__ = error
    return wrapped


def _coroutine_stack(coroutine: Any) -> list[traceback.FrameSummary]:
    frames = []
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        coroutine = coroutine.cr_await
    return traceback.StackSummary.extract(frames)
