"""Finds the assistant's turns in a rendered conversation.

Nothing is searched for that a row could hold too. A template may also write a turn otherwise once another follows it,
so the start of a conversation need not render as the start of the whole. The conversation is therefore rendered again
with a mark in one message, and what follows the mark is measured from the end.
"""

import re
from typing import Any

from nrl_api.errors import UserError
from nrl_trainer.data.chat import Chat, Span
from nrl_trainer.data.messages import shared_start
from nrl_trainer.experience import Messages

_MARK = "Xq7nrl0MARK9zW"
_CALL_ENDING = 24  # Characters that are enough to know the end of a tool call by.


class Turns:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        added = sorted(chat.tokenizer.get_added_vocab(), key=len, reverse=True)
        self._added_token = re.compile("|".join(re.escape(token) for token in added if token.strip()) or "(?!)")

    def find(self, messages: Messages, tools: list[Any] | None, wanted: list[int]) -> tuple[str, list[Span]]:
        """The whole text, and each `wanted` turn: from after its header, through the token that ends it."""
        text = self._chat.render(messages, generate=False, tools=tools)
        if not self._chat.has_template:
            return text, [(len(self._chat.render(messages[:1], generate=True)), len(text))]
        spans = []
        for at in wanted:
            start = self._start(messages, tools, at, text)
            calls = messages[at].get("tool_calls")
            end = self._end_of_call(messages, tools, at, text, start) if calls else self._end(messages, tools, at, text)
            spans.append((start, end))
        return text, spans

    def _start(self, messages: Messages, tools: list[Any] | None, at: int, text: str) -> int:
        asked = self._chat.render(messages[:at], generate=True, tools=tools)
        if text.startswith(asked):
            return len(asked)
        marked = _marked(messages, at - 1)
        header = self._chat.render(marked[:at], generate=True, tools=tools).rpartition(_MARK)[2]
        rest = self._after_mark(marked, tools, at - 1, text)
        shared = shared_start(header, rest)
        # The header may open a thought that the turn lacks, and `<think>` begins as `</think>` and `<b>` do.
        whole_tags = shared if shared == header else re.sub(r"<[^<>]*$", "", shared)
        return len(text) - len(rest) + len(whole_tags)

    def _end(self, messages: Messages, tools: list[Any] | None, at: int, text: str) -> int:
        rest = self._after_mark(_marked(messages, at), tools, at, text)
        blank = len(rest) - len(rest.lstrip())
        end = blank
        while token := self._added_token.match(rest, end):  # Some templates close the reply, and then the turn.
            end = token.end()
            if token[0] == self._chat.tokenizer.eos_token:
                return len(text) - len(rest) + end
        if token := self._added_token.match(rest, blank):
            return len(text) - len(rest) + token.end()
        # No token of its own ends a turn here, but text, such as a blank line.
        closing = self._chat.render(_marked(messages[: at + 1], at), generate=False, tools=tools).rpartition(_MARK)[2]
        shared = shared_start(closing, rest)
        token = self._added_token.search(shared)
        return len(text) - len(rest) + (token.end() if token else len(shared) or blank)

    def _end_of_call(self, messages: Messages, tools: list[Any] | None, at: int, text: str, start: int) -> int:
        """Calls are written after the content, so a mark in the next message bounds them."""
        limit = len(text)
        if at + 1 < len(messages):
            limit -= len(self._after_mark(_marked(messages, at + 1, first=True), tools, at + 1, text))
        if not all(call["function"]["name"] in text[start:limit] for call in messages[at]["tool_calls"]):
            raise UserError("the model's chat template leaves this row's tool calls out; choose a model that has tools")
        ending = self._chat.render(messages[: at + 1], generate=False, tools=tools).rstrip()[-_CALL_ENDING:]
        if (found := text.rfind(ending, start, limit)) < 0:
            raise _lost(at)
        return found + len(ending)

    def _after_mark(self, marked: Messages, tools: list[Any] | None, at: int, text: str) -> str:
        _, mark, rest = self._chat.render(marked, generate=False, tools=tools).rpartition(_MARK)
        if not mark or not text.endswith(rest):
            raise _lost(at)
        return rest


def _marked(messages: Messages, at: int, *, first: bool = False) -> Messages:
    """At the end of a message, or else where its text begins. A template may trim the space before that."""
    content = messages[at]["content"]
    cut = len(content) - len(content.lstrip()) * first
    return [*messages[:at], messages[at] | {"content": content[:cut] + _MARK + content[cut:]}, *messages[at + 1 :]]


def _lost(at: int) -> UserError:
    return UserError(
        f"the model's chat template leaves message {at + 1} out or rewrites it, so the turns to learn cannot be "
        "told apart; remove the message, or choose another model"
    )
