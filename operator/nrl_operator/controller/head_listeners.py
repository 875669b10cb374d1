"""Waits at each head for news, so that a run is looked at when something has happened, and seldom otherwise."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from nrl_operator.controller.head_client import HeadClient
from nrl_operator.kube.work_queue import Key
from nrl_operator.policy.observed import POLL_SECONDS

_SOONEST_SECONDS = 0.1


@dataclass
class Listeners:
    wake: Callable[[Key], None]
    crowding: Callable[[], float]
    _tasks: dict[Key, tuple[str, asyncio.Task[None]]] = field(default_factory=dict)

    def follow(self, key: Key, head: HeadClient | None) -> None:
        """In place of the one that the run had."""
        job, task = self._tasks.get(key, (None, None))
        if head and head.name == job:
            return
        if task:
            task.cancel()
            del self._tasks[key]
        if head:
            self._tasks[key] = head.name, asyncio.create_task(self._listen(key, head))

    async def _listen(self, key: Key, head: HeadClient) -> None:
        mark = ""
        haste = _SOONEST_SECONDS
        while True:
            pause = POLL_SECONDS * self.crowding()
            news = await head.news(mark, pause)
            if not news or news.over or news.mark != mark:
                self.wake(key)
            if not news:
                await asyncio.sleep(pause)
            elif news.over:  # Ray says so a moment later, and tells nobody.
                await asyncio.sleep(haste)
                haste = min(1.3 * haste, pause)
            else:
                mark = news.mark
                await asyncio.sleep(_SOONEST_SECONDS)
