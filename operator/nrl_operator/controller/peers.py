"""Finds, in the cache, the other runs that bear on a run's decisions."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from nrl_api.names import ENDED_PHASES
from nrl_api.schema.base import Json
from nrl_operator.controller.cache import Cache
from nrl_operator.kube.work_queue import ConcurrencyLimit
from nrl_operator.policy.peer_state import PeerState, awaited_run, sweep_of


def peers_of(run: Json, cache: Cache) -> tuple[PeerState, ...]:
    """Returns the runs that this one waits for, those of its sweep, and those that its TTL waits for."""
    namespace = run["metadata"]["namespace"]
    own_name = run["metadata"]["name"]
    has_ended = run.get("status", {}).get("phase") in ENDED_PHASES
    by_name = {own_name: run}
    source_name = awaited_run(run)
    while source_name and source_name not in by_name and (source := cache[namespace, source_name].run):
        by_name[source_name] = source
        source_name = awaited_run(source)

    sweep = sweep_of(run) if "sweep" in run["spec"] and not has_ended else None
    may_expire = has_ended and "ttlSecondsAfterFinished" in run["spec"]
    if sweep or may_expire:
        for other in cache.runs():
            is_related = sweep_of(other) == sweep if sweep else awaited_run(other) == own_name
            if is_related and other["metadata"]["namespace"] == namespace:
                by_name[other["metadata"]["name"]] = other
    return tuple(PeerState.of(peer) for name, peer in by_name.items() if name != own_name)


class SweepLocks:
    """Has the waiting runs of a sweep decide one at a time, so that two cannot take the same free place.

    Each written status goes into the cache at once, so the next to decide sees it.
    """

    def __init__(self, limit: ConcurrencyLimit) -> None:
        self._limit = limit
        self._locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def held_for(self, run: Json | None) -> AsyncIterator[None]:
        sweep = sweep_of(run) if run else None
        if not (run and sweep) or "maxRunning" not in run["spec"].get("sweep", {}) or PeerState.of(run).is_active:
            yield
            return
        lock = self._locks.setdefault((run["metadata"]["namespace"], sweep), asyncio.Lock())
        async with self._limit.released():
            await lock.acquire()
        try:
            yield
        finally:
            lock.release()
