"""Runs one reconcile at a time for each key, however often it is asked for, as client-go's work queue does.

Each key that has work gets a task of its own, which ends when the key needs no further reconcile. Requests that
arrive during a reconcile become one more.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from nrl_operator import logs, metrics
from nrl_operator.kube.client import is_outage

Key = tuple[str, str]  # A run's namespace and name.

log = logging.getLogger(__name__)
_MAX_CONCURRENT_RECONCILES = 64
_RUNS_AT_FULL_RATE = 250  # So many runs may all be polled as often as one alone.
_MAX_BACKOFF_SECONDS = 30.0


class ConcurrencyLimit:
    """Bounds the reconciles that work at once, for the API server's sake."""

    def __init__(self, count: int = _MAX_CONCURRENT_RECONCILES) -> None:
        self._semaphore = asyncio.Semaphore(count)

    @asynccontextmanager
    async def acquired(self) -> AsyncIterator[None]:
        await self._acquire()
        try:
            yield
        finally:
            self._semaphore.release()

    @asynccontextmanager
    async def released(self) -> AsyncIterator[None]:
        """Gives up the slot while a reconcile waits for its run's own pods, so that those which hang delay no other."""
        self._semaphore.release()
        try:
            yield
        finally:
            await self._acquire()

    async def _acquire(self) -> None:
        with metrics.QUEUE_DEPTH.track_inprogress():
            await self._semaphore.acquire()


class _Worker(NamedTuple):
    requested: asyncio.Event
    task: asyncio.Task[None]  # Held, since the event loop keeps only a weak reference.


class WorkQueue:
    """Calls `reconcile` for each key that is added, and again after a backoff if it raises."""

    def __init__(
        self, reconcile: Callable[[Key], Awaitable[float | None]], limit: ConcurrencyLimit, first_backoff: float = 0.5
    ) -> None:
        """`reconcile` returns the seconds until it wants to run again, if it does."""
        self._reconcile = reconcile
        self._first_backoff = first_backoff
        self._limit = limit
        self._workers: dict[Key, _Worker] = {}

    def add(self, key: Key | None) -> None:
        if key is None:
            return
        if key not in self._workers:
            requested = asyncio.Event()
            self._workers[key] = _Worker(requested, asyncio.create_task(self._work(key, requested)))
        self._workers[key].requested.set()

    def load_factor(self) -> float:
        """Returns how much to stretch routine polls, for the load not to grow with the number of live runs."""
        return max(1, len(self._workers) / _RUNS_AT_FULL_RATE)

    async def _work(self, key: Key, requested: asyncio.Event) -> None:
        backoff = self._first_backoff
        while True:
            async with self._limit.acquired():
                requested.clear()
                try:
                    with metrics.RECONCILE_SECONDS.time():
                        delay = await self._reconcile(key)
                    backoff = self._first_backoff
                except Exception as error:  # noqa: BLE001 - one run's error must not stop the other runs
                    _report_error(key, error, backoff)
                    delay = backoff
                    backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)
            if delay is None and not requested.is_set():
                del self._workers[key]
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(requested.wait(), delay)


def _report_error(key: Key, error: Exception, backoff: float) -> None:
    namespace, name = key
    log.error(
        "Could not reconcile %s/%s (%r); trying again in %.1f s",
        namespace,
        name,
        error,
        backoff,
        exc_info=None if is_outage(error) else error,
        extra=logs.run_fields(namespace, name),
    )
    metrics.RECONCILE_ERRORS.inc()
