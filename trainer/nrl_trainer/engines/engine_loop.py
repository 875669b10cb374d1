"""Keeps an engine generating between calls."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from nrl_trainer.engines.protocol import Engine
from nrl_trainer.samples import Completion, Request


class EngineLoop:
    """One thread does all work on the engine. Advancing queues behind other calls, so they wait a token at most."""

    def __init__(self, make: Callable[[], Engine]) -> None:
        self._thread = ThreadPoolExecutor(1)
        self.engine = self._thread.submit(make).result()
        self._batches: dict[int, list[Future[Completion]]] = {}
        self._singles: dict[int, Future[Completion]] = {}
        self._open: dict[str, Future[Completion]] = {}
        self._queued = self._paused = False

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        return self._thread.submit(function, *arguments).result()

    def submit(self, batch: int, requests: Sequence[Request]) -> None:
        keyed = {f"{batch}-{index}": request for index, request in enumerate(requests)}
        self._batches[batch] = self.call(self._accept, keyed)

    def collect(self, batch: int, seconds: float | None = None) -> list[Completion] | int:
        """The replies, or else how many of them have ended."""
        done, pending = wait(self._batches[batch], seconds)
        return len(done) if pending else [future.result() for future in self._batches.pop(batch)]

    def exchange(self, requests: Mapping[int, Request], seconds: float) -> dict[int, Completion]:
        """Takes requests that belong to no batch, and gives the replies to any such that have ended."""
        if requests:
            futures = self.call(self._accept, {f"single-{key}": request for key, request in requests.items()})
            self._singles.update(zip(requests, futures, strict=True))
        done = wait(self._singles.values(), seconds, FIRST_COMPLETED).done
        return {key: self._singles.pop(key).result() for key, future in list(self._singles.items()) if future in done}

    def pause(self) -> None:
        self._paused = True

    def start_update(self) -> None:
        self.pause()
        self.call(self.engine.start_update)

    def finish_update(self, version: int) -> None:
        self.call(self.engine.finish_update, version)
        self._paused = False
        self.call(self._queue)

    def _accept(self, keyed: dict[str, Request]) -> list[Future[Completion]]:
        self.engine.add_requests(keyed)
        self._open |= {key: Future() for key in keyed}
        self._queue()
        return [self._open[key] for key in keyed]

    def _queue(self) -> None:
        if self._open and not self._queued:
            self._queued = True
            self._thread.submit(self._advance)

    def _advance(self) -> None:
        self._queued = False
        if self._paused:
            return
        try:
            for key, reply in self.engine.step().items():
                self._open.pop(key).set_result(reply)
        except BaseException as error:  # noqa: BLE001 - whoever waits for a reply gets it
            while self._open:
                self._open.popitem()[1].set_exception(error)
        self._queue()
