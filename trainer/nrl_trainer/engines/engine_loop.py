"""Keeps an engine generating between the calls to its actor.

One thread does all work on the engine, in the order in which it was asked for. Each decoding step is a task of its own,
which queues the next one, so any other call waits for one token at most.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import ParamSpec, TypeVar

from nrl_trainer.engines.protocol import Engine
from nrl_trainer.samples import Completion, Request

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass
class _Batch:
    """Requests whose completions are returned together."""

    request_ids: list[str]
    completions: dict[str, Completion] = field(default_factory=dict)
    result: Future[list[Completion]] = field(default_factory=Future)

    def finish_if_complete(self) -> None:
        if len(self.completions) == len(self.request_ids):
            self.result.set_result([self.completions[request_id] for request_id in self.request_ids])


class EngineLoop:
    """An engine with its thread. Its methods are for one caller at a time."""

    def __init__(self, make_engine: Callable[[], Engine]) -> None:
        self._thread = ThreadPoolExecutor(1)
        self.engine = self._thread.submit(make_engine).result()
        self.num_completions = 0
        self.busy_seconds = 0.0  # All the time in which it has had a request to work on.
        self._batches: dict[tuple[str, int], _Batch] = {}  # Those that have not been taken, by their clients and ids.
        self._batch_of_request: dict[str, _Batch] = {}
        self._is_paused = False
        # Only the engine's thread uses these.
        self._num_running = 0
        self._step_is_queued = False

    def call(
        self, function: Callable[Arguments, Result], *arguments: Arguments.args, **keywords: Arguments.kwargs
    ) -> Result:
        """Runs a function in the engine's thread."""
        return self._thread.submit(function, *arguments, **keywords).result()

    def submit(self, batches: Mapping[int, Sequence[Request]], client: str = "") -> None:
        """Gives the engine all requests of the batches at once. Each `client` has batch ids of its own."""
        requests: dict[str, Request] = {}
        for batch_id, batch_requests in batches.items():
            by_id = {f"{client}{batch_id}-{index}": request for index, request in enumerate(batch_requests)}
            batch = _Batch(list(by_id))
            batch.finish_if_complete()  # It may be empty.
            self._batches[client, batch_id] = batch
            self._batch_of_request.update(dict.fromkeys(by_id, batch))
            requests |= by_id
        if requests:
            self._thread.submit(self.engine.add_requests, requests).result()
            self._thread.submit(self._start_stepping, len(requests))

    def take_finished(self, seconds: float | None, client: str = "") -> dict[int, list[Completion]]:
        """Waits up to `seconds` for a batch of the client's, and returns all that have ended, or raises their error."""
        results = {batch_id: batch.result for (owner, batch_id), batch in self._batches.items() if owner == client}
        if seconds != 0:
            wait(results.values(), seconds, FIRST_COMPLETED)
        finished_ids = [batch_id for batch_id, result in results.items() if result.done()]
        return {batch_id: self._batches.pop((client, batch_id)).result.result() for batch_id in finished_ids}

    def drain(self) -> None:
        """Waits for all batches under way, such as those of a client that was lost, unless the engine is paused."""
        if not self._is_paused:
            wait([batch.result for batch in self._batches.values()])

    def pause(self) -> None:
        """Stops generating after the current token, until an update has finished."""
        self._is_paused = True

    def start_update(self) -> None:
        self.pause()
        self.call(self.engine.start_update)

    def finish_update(self, version: int) -> None:
        self.call(self.engine.finish_update, version)
        self._is_paused = False
        self.call(self._queue_step)

    def _start_stepping(self, num_new_requests: int) -> None:
        self._num_running += num_new_requests
        self._queue_step()

    def _queue_step(self) -> None:
        if self._num_running > 0 and not self._step_is_queued:
            self._step_is_queued = True
            self._thread.submit(self._step_unless_paused)

    def _step_unless_paused(self) -> None:
        self._step_is_queued = False
        if not self._is_paused:
            began = time.perf_counter()
            self._step()
            self.busy_seconds += time.perf_counter() - began
            self._queue_step()

    def _step(self) -> None:
        try:
            for request_id, completion in self.engine.step().items():
                self._num_running -= 1
                self.num_completions += 1
                batch = self._batch_of_request.pop(request_id)
                batch.completions[request_id] = completion
                batch.finish_if_complete()
        except BaseException as error:  # noqa: BLE001 - whoever waits for a batch gets it
            self._num_running = 0
            while self._batch_of_request:
                _, batch = self._batch_of_request.popitem()
                if not batch.result.done():
                    batch.result.set_exception(error)
