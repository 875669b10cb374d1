"""What one API key opens: the queue of one try of one episode, within limits. Only the endpoint's thread uses it."""

import asyncio
import uuid
from collections import deque
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from aiohttp import StreamReader

from nrl_trainer.rollout.workflows.endpoint.api import ApiError
from nrl_trainer.rollout.workflows.endpoint.stored_responses import StoredResponses
from nrl_trainer.rollout.workflows.request_queue import ChatRequest, ChatResponse, RequestQueue

MAX_BODY_BYTES = 2**25
MAX_PENDING_BYTES = 2**26
MAX_PENDING_REQUESTS = 256
MAX_ABANDONED_REQUESTS = 256  # Each may cost a completion, and none counts as a turn.


@dataclass(eq=False)
class Exchange:
    """A request, together with its retries."""

    digest: bytes
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    response: Future[ChatResponse] | None = None
    num_waiting: int = 0
    is_answered: bool = False


class EpisodeAccess:
    """The requests that have come with one key."""

    def __init__(self, queue: RequestQueue) -> None:
        self.stored_responses = StoredResponses()
        self.num_empty_responses = 0
        self._queue = queue
        self._exchanges: deque[Exchange] = deque(maxlen=MAX_PENDING_REQUESTS)
        self._num_pending = 0
        self._pending_bytes = 0
        self._num_abandoned = 0

    @asynccontextmanager
    async def reading(self, content: StreamReader) -> AsyncIterator[bytes]:
        """Gives a request's body, which counts against the limits until the block ends."""
        if self._num_abandoned >= MAX_ABANDONED_REQUESTS:
            raise ApiError(400, f"This episode has left {self._num_abandoned} requests unread; raise the time-out")
        if self._num_pending >= MAX_PENDING_REQUESTS:
            raise ApiError(429, f"This episode has {self._num_pending} requests pending; wait for them")
        body = bytearray()
        self._num_pending += 1
        try:
            async for chunk in content.iter_any():
                body += chunk
                self._pending_bytes += len(chunk)
                if len(body) > MAX_BODY_BYTES:
                    raise ApiError(413, f"The request has over {MAX_BODY_BYTES} bytes; shorten it")
                if self._pending_bytes > MAX_PENDING_BYTES:
                    raise ApiError(429, f"This episode has over {MAX_PENDING_BYTES} bytes pending; wait for them")
            yield bytes(body)
        finally:
            self._num_pending -= 1
            self._pending_bytes -= len(body)

    @contextmanager
    def joining(self, digest: bytes, *, is_marked_as_retry: bool) -> Iterator[Exchange]:
        """Gives the exchange of a request. If its last client leaves early, it takes no turn.

        The same request again asks for another sample, unless it is marked as a retry or the first got no answer.
        """
        same = [exchange for exchange in self._exchanges if exchange.digest == digest]
        unanswered = [exchange for exchange in same if not exchange.num_waiting and not exchange.is_answered]
        if unanswered or (same and is_marked_as_retry):
            exchange = (unanswered or same)[-1]
        else:
            exchange = Exchange(digest)
            self._exchanges.append(exchange)
        exchange.num_waiting += 1
        try:
            yield exchange
            exchange.is_answered = True
        except ApiError:
            exchange.is_answered = True
            raise
        finally:
            exchange.num_waiting -= 1
            if not exchange.num_waiting and exchange.response and exchange.response.cancel():
                exchange.response = None
                self._num_abandoned += 1

    def submit(self, exchange: Exchange, request: ChatRequest) -> asyncio.Future[ChatResponse]:
        """Puts the request into the queue, unless an earlier try of it is there or has its response."""
        if not exchange.response or (exchange.response.done() and exchange.response.exception()):
            exchange.response = self._queue.put(request)
        response = asyncio.wrap_future(exchange.response)
        # If the client has left, nothing else reads the error, and asyncio would log it.
        response.add_done_callback(lambda done: done.cancelled() or done.exception())
        return response
