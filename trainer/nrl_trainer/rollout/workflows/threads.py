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

from nrl_trainer.rollout.workflows.request_queue import EpisodeAborted


@dataclass(frozen=True)
class Running:
    outcome: Future[Any]
    stack: Callable[[], list[traceback.FrameSummary]]  # Where it is now.
    interrupt: Callable[[], object]


def in_thread(function: Callable[[], Any]) -> Running:
    outcome = _new_outcome()

    def run() -> None:
        with suppress(EpisodeAborted):  # It may come when the function has just ended.
            try:
                outcome.set_result(function())
            except BaseException as error:  # noqa: BLE001 - whoever waits for the outcome gets it
                outcome.set_exception(_ordinary(error))

    def stack() -> list[traceback.FrameSummary]:
        frame = sys._current_frames().get(thread.ident or 0)
        return traceback.extract_stack(frame) if frame else []

    def interrupt() -> None:
        """At its next line of Python. Otherwise an endless loop would slow the driver for the rest of the run."""
        if not outcome.done():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread.ident or 0), ctypes.py_object(EpisodeAborted)
            )

    thread = threading.Thread(target=run, name="workflow", daemon=True)
    thread.start()
    return Running(outcome, stack, interrupt)


class Loop:
    """An event loop in a thread of its own."""

    def __init__(self, name: str) -> None:
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def start(self, function: Callable[[], Awaitable[Any]]) -> Running:
        outcome = _new_outcome()

        async def run() -> None:
            try:
                outcome.set_result(await function())
            except BaseException as error:  # noqa: BLE001 - whoever waits for the outcome gets it
                outcome.set_exception(_ordinary(error))

        coroutine = run()
        task = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        return Running(outcome, lambda: _awaiting(coroutine), task.cancel)

    def close(self) -> None:
        """Lets its tasks clean up, without waiting for that."""
        asyncio.run_coroutine_threadsafe(self._end(), self._loop)

    def _serve(self) -> None:
        self._loop.run_forever()
        self._loop.close()

    async def _end(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        self._loop.stop()


def _new_outcome() -> Future[Any]:
    outcome: Future[Any] = Future()
    outcome.set_running_or_notify_cancel()  # So that it can always be set.
    return outcome


def _ordinary(error: BaseException) -> Exception:
    """Such as SystemExit, which must end only the user's function."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    wrapped = RuntimeError(f"it raised {error!r}")
    wrapped.__cause__ = error
    return wrapped


def _awaiting(coroutine: Any) -> list[traceback.FrameSummary]:
    frames = []
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        coroutine = coroutine.cr_await
    return traceback.StackSummary.extract(frames)
