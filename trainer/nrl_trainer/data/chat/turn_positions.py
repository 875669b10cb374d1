"""Finds where an assistant's turn is in a rendered conversation.

Nothing is searched for that a row could hold too. A template may also write a turn otherwise once another follows it,
so the start of a conversation need not render as the start of the whole. The conversation is therefore rendered again
with a mark in one message, and what follows the mark is measured from the end.

    … <|im_start|>assistant\\n the content and the tool calls <|im_end|> …
                              ▲ start                       ▲ body_end ▲ stop_end
"""

import re
from typing import Any

from nrl_api.errors import UserError
from nrl_trainer.data.chat.probes import MARK
from nrl_trainer.data.chat.renderer import ChatRenderer
from nrl_trainer.data.conversations.reasoning import REASONING
from nrl_trainer.data.values import common_prefix
from nrl_trainer.experience import Messages

_CALL_TAIL_CHARACTERS = 24  # They are enough to know the end of a tool call by.
_WHITE_SPACE = re.compile(r"\s*")


class RenderedConversation:
    """A conversation as the template writes it. A `turn` is always the index of an assistant's message."""

    def __init__(self, chat: ChatRenderer, messages: Messages, tools: list[Any] | None) -> None:
        self._chat = chat
        self._messages = messages
        self._tools = tools
        self.text = self._render(messages)

    def ending_with(self, turn: int) -> "RenderedConversation":
        """Returns the conversation in which this turn is the last."""
        return RenderedConversation(self._chat, self._messages[: turn + 1], self._tools)

    def prompt(self, turn: int) -> str:
        """Returns the text that would ask the model for this turn."""
        return self._render(self._messages[:turn], generate=True)

    def start(self, turn: int) -> tuple[int, str]:
        """Returns where the turn's header ends, and the rest of the generation prompt, if this header lacks some."""
        prompt = self.prompt(turn)
        if self.text.startswith(prompt):
            return len(prompt), ""
        marked = _mark_end(self._messages, turn - 1)
        header = self._render(marked[:turn], generate=True).rpartition(MARK)[2]
        rest = self._text_after_mark(marked, turn - 1)
        written_header = common_prefix(header, rest)
        if written_header != header:
            # The header may open a thought that the turn lacks, and `<think>` begins as `</think>` and `<b>` do.
            written_header = re.sub(r"<[^<>]*$", "", written_header)
        return len(self.text) - len(rest) + len(written_header), header[len(written_header) :]

    def body_end(self, turn: int, start: int) -> int:
        """Returns where the turn's content ends, or its last tool call."""
        calls = self._messages[turn].get("tool_calls")
        if not calls:
            return len(self.text) - len(self._text_after_mark(_mark_end(self._messages, turn), turn))
        limit = self._next_content_start(turn)
        names = [call["function"]["name"] for call in calls]
        if not all(name in self.text[start:limit] for name in names):
            raise UserError("the model's chat template leaves this row's tool calls out; choose a model that has tools")
        suffix = self._chat.stop_tokens.last_turn_suffix.rstrip()
        through_calls = self.ending_with(turn).text.rstrip().removesuffix(suffix)
        tail_start = max(len(through_calls) - _CALL_TAIL_CHARACTERS, through_calls.rfind(names[-1]))
        tail = through_calls[tail_start:]
        position = self.text.rfind(tail, start, limit)
        if position < 0:
            raise _message_lost_error(turn)
        return position + len(tail)

    def stop_end(self, turn: int, body_end: int) -> int | None:
        """Returns where the stop token after the turn's body ends, or None if the template writes none there."""
        pattern = self._chat.stop_tokens.pattern
        space = _WHITE_SPACE.match(self.text, body_end)
        assert space, "it matches the empty text"
        stop = pattern.match(self.text, space.end())
        if not stop:
            stop = pattern.search(self.text, body_end, self._next_content_start(turn))
        return stop.end() if stop else None

    def shows_reasoning(self, turn: int) -> bool:
        """Whether the template writes this turn's reasoning."""
        marked = list(self._messages)
        marked[turn] = marked[turn] | {REASONING: MARK}
        return MARK in self._render(marked)

    def _next_content_start(self, turn: int) -> int:
        if turn + 1 == len(self._messages):
            return len(self.text)
        return len(self.text) - len(self._text_after_mark(_mark_start(self._messages, turn + 1), turn + 1))

    def _text_after_mark(self, marked: Messages, marked_index: int) -> str:
        _, mark, rest = self._render(marked).rpartition(MARK)
        if not mark or not self.text.endswith(rest):
            raise _message_lost_error(marked_index)
        return rest

    def _render(self, messages: Messages, *, generate: bool = False) -> str:
        return self._chat.render(messages, generate=generate, tools=self._tools)


def _mark_end(messages: Messages, index: int) -> Messages:
    return _with_content(messages, index, messages[index]["content"] + MARK)


def _mark_start(messages: Messages, index: int) -> Messages:
    """Puts the mark where a message's text begins, after any space, which a template may trim."""
    content = messages[index]["content"]
    text = content.lstrip()
    return _with_content(messages, index, content.removesuffix(text) + MARK + text)


def _with_content(messages: Messages, index: int, content: str) -> Messages:
    return [*messages[:index], messages[index] | {"content": content}, *messages[index + 1 :]]


def _message_lost_error(index: int) -> UserError:
    return UserError(
        f"the model's chat template leaves message {index + 1} out or rewrites it, so the turns to learn cannot be "
        "told apart; remove the message, or choose another model"
    )
