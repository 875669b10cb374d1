"""Renders a conversation so that each turn to learn is whole: it has its reasoning, and it ends with a stop token.

The text is the template's own, but for two repairs to those turns. Reasoning that the template cuts is put back, and a
stop token is added where the template writes none.
"""

import re
from dataclasses import dataclass, replace
from typing import Any

from nrl_api.errors import UserError
from nrl_trainer.data.chat.renderer import ChatRenderer, Span
from nrl_trainer.data.chat.turn_positions import Rendering
from nrl_trainer.data.conversations import reasoning
from nrl_trainer.data.conversations.reasoning import CLOSE_TAG, OPEN_TAG, REASONING
from nrl_trainer.experience import Messages

_THOUGHT = "Xq7nrl0THOUGHT9zW"  # Takes the place of tagged reasoning, which a template might cut.
# Some templates begin a turn that seems to have no reasoning with an empty thought.
_EMPTY_THOUGHT = re.compile(rf"({OPEN_TAG}\s*)?({CLOSE_TAG}\s*)?")
_ENDS_WITH_EMPTY_THOUGHT = re.compile(rf"{_EMPTY_THOUGHT.pattern}\Z")


@dataclass(frozen=True)
class _Turn:
    """`header` and `learned` take the place of the template's text from `start` to `end`."""

    start: int
    end: int
    learned: str
    header: str = ""


class Turns:
    def __init__(self, chat: ChatRenderer) -> None:
        self._chat = chat

    def find(self, messages: Messages, tools: list[Any] | None, wanted: list[int]) -> tuple[str, list[Span]]:
        """The whole text, and each `wanted` turn: from after its header, through the token that stops it."""
        if not self._chat.has_template:
            text = self._chat.render(messages, generate=False, tools=tools)
            return text, [(len(self._chat.render(messages[:1], generate=True)), len(text.rstrip()))]
        prepared = [self._prepared(message) if at in wanted else message for at, message in enumerate(messages)]
        whole = Rendering(self._chat, prepared, tools)
        text = ""
        spans = []
        copied = 0
        for at in wanted:
            turn = self._turn(whole, at, messages[at], prepared[at])
            text += whole.text[copied : turn.start] + turn.header
            spans.append((len(text), len(text) + len(turn.learned)))
            text += turn.learned
            copied = turn.end
        return text + whole.text[copied:], spans

    def _prepared(self, message: dict[str, Any]) -> dict[str, Any]:
        """The message with its reasoning where the template takes it, and with no stop token of its own at the end."""
        if stop := self._chat.stop_tokens.final(message["content"]):
            message = message | {"content": message["content"].rstrip().removesuffix(stop)}
        if self._chat.reasoning_key:
            return reasoning.under_key(message)
        thought, answer = reasoning.tagged(message, "")
        if not thought:
            return message
        # Many templates leave out the content of a message with calls, or write it after them.
        has_only_calls = message.get("tool_calls") and not answer.strip()
        return reasoning.with_content(message, "" if has_only_calls else _THOUGHT + answer)

    def _turn(self, whole: Rendering, at: int, message: dict[str, Any], prepared: dict[str, Any]) -> _Turn:
        start, missing_header = whole.start(at)
        body_end = whole.body_end(at, start)
        turn = _Turn(start, body_end, whole.text[start:body_end])
        if REASONING in prepared and not whole.shows_reasoning(at):
            turn = _as_the_last_turn(turn, whole.until(at), at, missing_header)
        elif not self._chat.reasoning_key and reasoning.tagged(message, "")[0]:
            turn = _with_thought(turn, whole, at, message, is_marked=bool(prepared["content"]))

        endings = self._chat.stop_tokens
        has_calls = bool(message.get("tool_calls"))
        if has_calls and endings.final(turn.learned):
            return turn
        end = whole.stop_end(at, body_end)
        if end is None:
            return replace(turn, learned=turn.learned + endings.for_turn(has_calls=has_calls))
        return replace(turn, end=end, learned=turn.learned + whole.text[body_end:end])


def _as_the_last_turn(turn: _Turn, shortened: Rendering, at: int, missing_header: str) -> _Turn:
    """The turn as the template writes it while nothing follows, which is when it keeps the reasoning."""
    if not shortened.shows_reasoning(at):
        raise _reasoning_lost(at)
    start, still_missing = shortened.start(at)
    learned = shortened.text[start : shortened.body_end(at, start)]
    gained = len(missing_header) - len(still_missing)
    return _Turn(turn.start + min(gained, 0), turn.end, learned, missing_header[: max(gained, 0)])


def _with_thought(turn: _Turn, whole: Rendering, at: int, message: dict[str, Any], *, is_marked: bool) -> _Turn:
    """The turn with its tagged reasoning in place of `_THOUGHT`, or else at its start."""
    if is_marked:
        before, mark, rest = turn.learned.partition(_THOUGHT)
        if not mark:
            raise _reasoning_lost(at)
    else:
        empty = _EMPTY_THOUGHT.match(turn.learned)
        assert empty, "it matches the empty text"
        before = empty[0]
        rest = turn.learned[empty.end() :]
    # An empty thought gives way to the real one. It may begin within the header.
    empty = _ENDS_WITH_EMPTY_THOUGHT.search(whole.text, 0, turn.start + len(before))
    assert empty, "it matches the empty text"
    prompt = whole.prompt(at)
    thought, _ = reasoning.tagged(message, prompt)
    if opening := reasoning.opening(prompt):
        return _Turn(empty.start(), turn.end, reasoning.after(prompt, thought) + rest, opening)
    start = min(turn.start, empty.start())
    return _Turn(start, turn.end, whole.text[start : empty.start()] + thought + rest)


def _reasoning_lost(at: int) -> UserError:
    return UserError(
        f"the model's chat template leaves out the reasoning of message {at + 1}; remove the reasoning, or give "
        "another template in spec.model.chatTemplate"
    )
