"""Finds where an assistant's turn is in a rendered conversation.

Nothing is searched for that a row could hold too. A template may also write a turn otherwise once another follows it,
so the start of a conversation need not render as the start of the whole. The conversation is therefore rendered again
with a mark in one message, and what follows the mark is measured from the end.
"""

import re
from typing import Any

from nrl_api.errors import UserError
from nrl_trainer.data.chat.probes import MARK
from nrl_trainer.data.chat.renderer import ChatRenderer
from nrl_trainer.data.conversations.messages import shared_start
from nrl_trainer.data.conversations.reasoning import REASONING
from nrl_trainer.experience import Messages

_CALL_ENDING = 24  # Characters that are enough to know the end of a tool call by.
_SPACE = re.compile(r"\s*")


class Rendering:
    """A conversation as the template writes it. `at` is always the index of one of its assistant's messages."""

    def __init__(self, chat: ChatRenderer, messages: Messages, tools: list[Any] | None) -> None:
        self._chat = chat
        self._messages = messages
        self._tools = tools
        self.text = self._render(messages)

    def until(self, at: int) -> "Rendering":
        """The conversation in which this turn is the last."""
        return Rendering(self._chat, self._messages[: at + 1], self._tools)

    def prompt(self, at: int) -> str:
        """The text that would ask the model for this turn."""
        return self._render(self._messages[:at], generate=True)

    def start(self, at: int) -> tuple[int, str]:
        """Where the turn's header ends, and the rest of the header that asks for a turn, if this one lacks it."""
        prompt = self.prompt(at)
        if self.text.startswith(prompt):
            return len(prompt), ""
        marked = _marked(self._messages, at - 1)
        header = self._render(marked[:at], generate=True).rpartition(MARK)[2]
        rest = self._after_mark(marked, at - 1)
        shared = shared_start(header, rest)
        # The header may open a thought that the turn lacks, and `<think>` begins as `</think>` and `<b>` do.
        whole_tags = shared if shared == header else re.sub(r"<[^<>]*$", "", shared)
        return len(self.text) - len(rest) + len(whole_tags), header[len(whole_tags) :]

    def body_end(self, at: int, start: int) -> int:
        """Where the turn's content ends, or its last tool call."""
        calls = self._messages[at].get("tool_calls")
        if not calls:
            return len(self.text) - len(self._after_mark(_marked(self._messages, at), at))
        limit = self._next_content(at)
        names = [call["function"]["name"] for call in calls]
        if not all(name in self.text[start:limit] for name in names):
            raise UserError("the model's chat template leaves this row's tool calls out; choose a model that has tools")
        body = self.until(at).text.rstrip().removesuffix(self._chat.stop_tokens.closing.rstrip())
        ending = body[max(len(body) - _CALL_ENDING, body.rfind(names[-1])) :]
        position = self.text.rfind(ending, start, limit)
        if position < 0:
            raise _lost(at)
        return position + len(ending)

    def stop_end(self, at: int, body_end: int) -> int | None:
        """Where the stop token that follows the turn's body ends. It is None if the template writes none there."""
        stop_token = self._chat.stop_tokens.stop_token
        space = _SPACE.match(self.text, body_end)
        assert space, "it matches the empty text"
        stop = stop_token.match(self.text, space.end())
        stop = stop or stop_token.search(self.text, body_end, self._next_content(at))
        return stop.end() if stop else None

    def shows_reasoning(self, at: int) -> bool:
        marked = list(self._messages)
        marked[at] = marked[at] | {REASONING: MARK}
        return MARK in self._render(marked)

    def _next_content(self, at: int) -> int:
        """Where the text of the next message begins."""
        if at + 1 == len(self._messages):
            return len(self.text)
        return len(self.text) - len(self._after_mark(_marked(self._messages, at + 1, first=True), at + 1))

    def _after_mark(self, marked: Messages, at: int) -> str:
        _, mark, rest = self._render(marked).rpartition(MARK)
        if not mark or not self.text.endswith(rest):
            raise _lost(at)
        return rest

    def _render(self, messages: Messages, *, generate: bool = False) -> str:
        return self._chat.render(messages, generate=generate, tools=self._tools)


def _marked(messages: Messages, at: int, *, first: bool = False) -> Messages:
    """At the end of a message, or else where its text begins. A template may trim the space before that."""
    content = messages[at]["content"]
    cut = len(content) - len(content.lstrip()) * first
    return [*messages[:at], messages[at] | {"content": content[:cut] + MARK + content[cut:]}, *messages[at + 1 :]]


def _lost(at: int) -> UserError:
    return UserError(
        f"the model's chat template leaves message {at + 1} out or rewrites it, so the turns to learn cannot be "
        "told apart; remove the message, or choose another model"
    )
