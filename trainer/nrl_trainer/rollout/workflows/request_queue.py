"""How an episode's questions reach the main thread, which alone may talk to the engines."""

import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from nrl_trainer.debugging import CLOCK
from nrl_trainer.experience import Messages
from nrl_trainer.rollout.workflows.tool_calls import Call


class EpisodeAborted(BaseException):
    """Ends a try that is given up. It is no Exception, so that the workflow's handlers let it through."""


@dataclass(frozen=True)
class ChatRequest:
    messages: Messages
    tools: list[dict[str, Any]] = field(default_factory=list)
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class ChatResponse:
    content: str = ""
    calls: tuple[Call, ...] = ()  # Also those that cannot be read, whose text stays in the content.
    truncated: bool = False
    prompt_tokens: int = 0
    reply_tokens: int = 0

    def message(self) -> dict[str, Any]:
        written = [call.written() for call in self.calls if not call.fault]
        return {"role": "assistant", "content": self.content} | ({"tool_calls": written} if written else {})


@dataclass(frozen=True)
class Asked:
    question: ChatRequest
    answer: Future[ChatResponse]  # Cancelled if the asker stops waiting.
    at: float


class RequestQueue:
    """Of one try."""

    def __init__(self, wake: threading.Event) -> None:
        self.truncated = False
        self._wake = wake
        self._lock = threading.Lock()
        self._closed = False
        self._asked: deque[Asked] = deque()

    def ask(self, question: ChatRequest) -> Future[ChatResponse]:
        """From any thread."""
        asked = Asked(question, Future(), CLOCK.now())
        with self._lock:
            self.require_open()
            self._asked.append(asked)
        self._wake.set()
        return asked.answer

    def require_open(self) -> None:
        if self._closed:
            raise EpisodeAborted

    def first(self) -> Asked | None:
        return self._asked[0] if self._asked else None

    def take(self) -> Future[ChatResponse] | None:
        """Removes the first, and gives its future if that is still awaited."""
        future = self._asked.popleft().answer
        return future if future.set_running_or_notify_cancel() else None

    def close(self) -> bool:
        """Whether anyone was waiting for an answer."""
        with self._lock:
            self._closed = True
        waiting = list(filter(None, [self.take() for _ in range(len(self._asked))]))
        for future in waiting:
            future.set_exception(EpisodeAborted())
        return bool(waiting)
