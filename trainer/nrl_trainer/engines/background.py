"""Keeps an engine generating between calls."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from nrl_trainer.engines.protocol import Engine
from nrl_trainer.samples import Reply, Request


class Background:
    """One thread does all work on the engine. Advancing queues behind other calls, so they wait a token at most."""

    def __init__(self, make: Callable[[], Engine]) -> None:
        self._thread = ThreadPoolExecutor(1)
        self.engine = self._thread.submit(make).result()
        self._batches: dict[int, list[Future[Reply]]] = {}
        self._open: dict[str, Future[Reply]] = {}
        self._queued = self._paused = False

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        return self._thread.submit(function, *arguments).result()

    def submit(self, batch: int, requests: Sequence[Request]) -> None:
        self.call(self._accept, batch, requests)

    def collect(self, batch: int, seconds: float | None = None) -> list[Reply] | int:
        """The replies, or else how many of them have ended."""
        done, pending = wait(self._batches[batch], seconds)
        return len(done) if pending else [future.result() for future in self._batches.pop(batch)]

    def pause(self) -> None:
        self._paused = True

    def start_update(self) -> None:
        self.pause()
        self.call(self.engine.start_update)

    def finish_update(self, version: int) -> None:
        self.call(self.engine.finish_update, version)
        self._paused = False
        self.call(self._queue)

    def _accept(self, batch: int, requests: Sequence[Request]) -> None:
        keyed = {f"{batch}-{index}": request for index, request in enumerate(requests)}
        self.engine.submit(keyed)
        self._open |= {key: Future() for key in keyed}
        self._batches[batch] = [self._open[key] for key in keyed]
        self._queue()

    def _queue(self) -> None:
        if self._open and not self._queued:
            self._queued = True
            self._thread.submit(self._advance)

    def _advance(self) -> None:
        self._queued = False
        if self._paused:
            return
        try:
            for key, reply in self.engine.advance().items():
                self._open.pop(key).set_result(reply)
        except BaseException as error:  # noqa: BLE001 - whoever waits for a reply gets it
            while self._open:
                self._open.popitem()[1].set_exception(error)
        self._queue()
