"""Runs one reconcile at a time for each key, however often it is asked for."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from nrl_operator import logs, metrics
from nrl_operator.kube.client import is_outage

Key = tuple[str, str]  # A run's namespace and name.

log = logging.getLogger(__name__)
_AT_ONCE = 64
_CROWD = 250  # Runs that may all be looked at as often as one alone.
_LONGEST_BACKOFF_SECONDS = 30.0


class Slots:
    """Bounds the reconciles that work at once, for the API server's sake."""

    def __init__(self, count: int = _AT_ONCE) -> None:
        self._free = asyncio.Semaphore(count)

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        await self._take()
        try:
            yield
        finally:
            self._free.release()

    @asynccontextmanager
    async def lent(self) -> AsyncIterator[None]:
        """While waiting for a run's own pods, so that those which hang hold up no other run."""
        self._free.release()
        try:
            yield
        finally:
            await self._take()

    async def _take(self) -> None:
        with metrics.QUEUE_DEPTH.track_inprogress():
            await self._free.acquire()


class WorkQueue:
    def __init__(
        self, reconcile: Callable[[Key], Awaitable[float | None]], slots: Slots, first_backoff: float = 0.5
    ) -> None:
        """`reconcile` returns the seconds until it wants to run again, if it does."""
        self._reconcile = reconcile
        self._first_backoff = first_backoff
        self._slots = slots
        self._active: dict[Key, tuple[asyncio.Event, asyncio.Task[None]]] = {}

    def add(self, key: Key | None) -> None:
        if key is None:
            return
        if key not in self._active:
            wanted = asyncio.Event()
            self._active[key] = wanted, asyncio.create_task(self._serve(key, wanted))
        self._active[key][0].set()

    def crowding(self) -> float:
        """How many times as long a routine wait should be, for the load not to grow with the number of live runs."""
        return max(1, len(self._active) / _CROWD)

    async def _serve(self, key: Key, wanted: asyncio.Event) -> None:
        backoff = self._first_backoff
        while True:
            async with self._slots.held():
                wanted.clear()
                try:
                    with metrics.RECONCILE_SECONDS.time():
                        delay = await self._reconcile(key)
                        backoff = self._first_backoff
                except Exception as error:  # One run's trouble must not stop the others.
                    message = "Could not reconcile %s/%s (%r); trying again in %.1f s"
                    log.error(message, *key, error, backoff, exc_info=not is_outage(error), extra=logs.about(*key))
                    metrics.RECONCILE_ERRORS.inc()
                    delay = backoff
                    backoff = min(2 * backoff, _LONGEST_BACKOFF_SECONDS)
            if delay is None and not wanted.is_set():
                del self._active[key]
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(wanted.wait(), delay)
