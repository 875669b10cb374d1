"""Long-polls each run's reporter, so that a run is reconciled when something has happened, and seldom otherwise."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from nrl_operator.controller.head_client import HeadClient
from nrl_operator.kube.work_queue import Key
from nrl_operator.policy.decision import POLL

_MIN_PAUSE_SECONDS = 0.1


class _Poll(NamedTuple):
    head_name: str
    task: asyncio.Task[None]


@dataclass
class LongPolls:
    """One task for each run that has a head pod."""

    enqueue: Callable[[Key], None]
    load_factor: Callable[[], float]  # See `WorkQueue.load_factor`.
    _polls: dict[Key, _Poll] = field(default_factory=dict)

    def follow(self, key: Key, head: HeadClient | None) -> None:
        """Polls that head from now on, in place of the one that the run had. None stops the polling."""
        current = self._polls.get(key)
        if current and head and current.head_name == head.name:
            return
        if current:
            current.task.cancel()
            del self._polls[key]
        if head:
            self._polls[key] = _Poll(head.name, asyncio.create_task(self._poll(key, head)))

    async def _poll(self, key: Key, head: HeadClient) -> None:
        mark = ""
        pause_after_end = _MIN_PAUSE_SECONDS
        while True:
            interval = POLL.seconds * self.load_factor()
            result = await head.long_poll(mark, interval)
            if not result or result.over or result.mark != mark:
                self.enqueue(key)
            if not result:
                await asyncio.sleep(interval)
            elif result.over:  # Ray marks the job as ended a moment later, and tells nobody.
                await asyncio.sleep(pause_after_end)
                pause_after_end = min(1.3 * pause_after_end, interval)
            else:
                mark = result.mark
                await asyncio.sleep(_MIN_PAUSE_SECONDS)
