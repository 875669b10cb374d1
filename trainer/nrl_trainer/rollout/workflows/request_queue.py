"""How an episode's chat requests reach the worker's scheduling thread, which alone may talk to the engines."""

import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from nrl_trainer.data.conversations.reasoning import REASONING
from nrl_trainer.debugging import CLOCK
from nrl_trainer.experience import Messages
from nrl_trainer.rollout.workflows.tool_calls import THINKING_MARKS, ToolCall, split_thinking

# The endpoint's error has these words. By them the runner knows it in whatever a client library raises.
OUT_OF_ROOM = "the episode has run out of tokens or of turns"


class EpisodeAborted(BaseException):
    """Ends a try that is given up. It is no Exception, so that the workflow's handlers let it through."""


@dataclass(frozen=True)
class ChatRequest:
    """A workflow's request for the model's next turn."""

    messages: Messages
    tools: list[dict[str, Any]] = field(default_factory=list)  # Their JSON schemas.
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    # A client library rewrites a history by habit. A workflow that changes its own messages means the change.
    match_by_meaning: bool = False
    only_counts: bool = False  # Whether it asks for `prompt_tokens` alone, and takes no turn.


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
    stop_string: str | None = None  # The one that ended it.
    starts_in_thinking: bool = False  # Whether the chat template opened the thinking with which `content` begins.

    @property
    def is_out_of_room(self) -> bool:
        return self.truncated and not self.tokens

    @property
    def completion_tokens(self) -> int:
        return len(self.tokens)

    def message(self) -> dict[str, Any]:
        """Returns the assistant's message, as chat templates take it."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if valid_calls := [call.as_dict() for call in self.tool_calls if not call.error]:
            message["tool_calls"] = valid_calls
        return message

    def message_with_thinking_apart(self) -> dict[str, Any]:
        """Returns the message with only the answer as its content, and the thinking before that under `REASONING`."""
        openings = tuple(marks.opening for marks in THINKING_MARKS)
        if not self.starts_in_thinking and not self.content.lstrip().startswith(openings):
            return self.message()
        text = openings[0] + self.content if self.starts_in_thinking else self.content
        thought, answer = split_thinking(text, THINKING_MARKS)
        return self.message() | {"content": answer} | ({REASONING: thought} if thought else {})


@dataclass(frozen=True, eq=False)
class PendingRequest:
    """A chat request that has yet to be answered."""

    request: TurnRequest
    response: Future[ChatResponse]  # It is cancelled if the workflow stops waiting.
    made_at: float


class RequestQueue:
    """The chat requests of one try of an episode. Any thread may `put`, and the scheduler does the rest."""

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
            # The first stays even if it is cancelled, since an engine may be at work on it.
            for abandoned in [other for other in list(self._pending)[1:] if other.response.cancelled()]:
                self._pending.remove(abandoned)
            self._pending.append(pending)
        self._wakeup.set()
        return pending.response

    def require_open(self) -> None:
        if self._is_closed:
            raise EpisodeAborted

    def peek(self) -> PendingRequest | None:
        with self._lock:
            return self._pending[0] if self._pending else None

    def pop(self) -> Future[ChatResponse] | None:
        """Removes the first request, and returns the future of its response if that is still awaited."""
        with self._lock:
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
