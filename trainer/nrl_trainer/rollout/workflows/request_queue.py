"""How an episode's chat requests reach the main thread, which alone may talk to the engines."""

import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from nrl_trainer.debugging import CLOCK
from nrl_trainer.experience import Messages
from nrl_trainer.rollout.workflows.tool_calls import ToolCall


class EpisodeAborted(BaseException):
    """Ends a try that is given up. It is no Exception, so that the workflow's handlers let it through."""


@dataclass(frozen=True)
class ChatRequest:
    """A workflow's request for the model's next turn."""

    messages: Messages
    tools: list[dict[str, Any]] = field(default_factory=list)  # Their JSON schemas.
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class TokenRequest:
    """A request from a client that applies the chat template itself."""

    tokens: list[int]  # All that the model reads.
    max_tokens: int | None = None
    stop_token_ids: tuple[int, ...] = ()  # In addition to the model's own.

    @property
    def stop(self) -> tuple[str, ...]:
        return ()


TurnRequest = ChatRequest | TokenRequest


@dataclass(frozen=True)
class ChatResponse:
    """The model's turn, as text and tool calls, and as it was sampled. It has no tokens if there was no room for it."""

    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()  # Also those that cannot be parsed, whose text stays in the content.
    truncated: bool = False
    prompt_tokens: int = 0
    tokens: list[int] = field(default_factory=list)  # With the one that stopped it.
    logprobs: list[float] = field(default_factory=list)

    @property
    def completion_tokens(self) -> int:
        return len(self.tokens)

    def message(self) -> dict[str, Any]:
        """Returns the assistant's message, as chat templates take it."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if valid_calls := [call.as_dict() for call in self.tool_calls if not call.error]:
            message["tool_calls"] = valid_calls
        return message


@dataclass(frozen=True)
class PendingRequest:
    """A chat request that has yet to be answered."""

    request: TurnRequest
    response: Future[ChatResponse]  # It is cancelled if the workflow stops waiting.
    made_at: float


class RequestQueue:
    """The chat requests of one try of an episode. Any thread may `put`, and the main thread does the rest."""

    def __init__(self, wakeup: threading.Event) -> None:
        self.truncated = False  # Whether the episode has run out of room or of turns.
        self._wakeup = wakeup
        self._lock = threading.Lock()
        self._is_closed = False
        self._pending: deque[PendingRequest] = deque()

    def put(self, request: TurnRequest) -> Future[ChatResponse]:
        pending = PendingRequest(request, Future(), CLOCK.now())
        with self._lock:
            self.require_open()
            self._pending.append(pending)
        self._wakeup.set()
        return pending.response

    def require_open(self) -> None:
        if self._is_closed:
            raise EpisodeAborted

    def peek(self) -> PendingRequest | None:
        return self._pending[0] if self._pending else None

    def pop(self) -> Future[ChatResponse] | None:
        """Removes the first request, and returns the future of its response if that is still awaited."""
        response = self._pending.popleft().response
        return response if response.set_running_or_notify_cancel() else None

    def close(self) -> bool:
        """Fails all requests with `EpisodeAborted`, and returns whether any was awaited."""
        with self._lock:
            self._is_closed = True
        was_awaited = False
        while self._pending:
            if response := self.pop():
                response.set_exception(EpisodeAborted())
                was_awaited = True
        return was_awaited
