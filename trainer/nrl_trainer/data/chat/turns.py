"""Renders a conversation so that each turn to learn is complete: it has its reasoning, and it ends with a stop token.

The text is the template's own, but for two repairs to those turns. Reasoning that the template cuts is put back, and a
stop token is added where the template writes none.
"""

import re
from dataclasses import dataclass, replace
from typing import Any

from nrl_api.errors import UserError
from nrl_trainer.data.chat.renderer import ChatRenderer, Span
from nrl_trainer.data.chat.turn_positions import RenderedConversation
from nrl_trainer.data.conversations import reasoning
from nrl_trainer.data.conversations.reasoning import CLOSE_TAG, OPEN_TAG, REASONING
from nrl_trainer.experience import Messages

_THOUGHT_MARK = "Xq7nrl0THOUGHT9zW"  # It takes the place of tagged reasoning, which a template might cut.
# Some templates begin a turn that seems to have no reasoning with an empty thought.
_EMPTY_THOUGHT = re.compile(rf"({OPEN_TAG}\s*)?({CLOSE_TAG}\s*)?")
_ENDS_WITH_EMPTY_THOUGHT = re.compile(rf"{_EMPTY_THOUGHT.pattern}\Z")


@dataclass(frozen=True)
class _TurnEdit:
    """An edit to the template's text: `header` and `learned` take the place of what is from `start` to `end`."""

    start: int
    end: int
    learned: str
    header: str = ""


def render_with_loss_spans(
    chat: ChatRenderer, messages: Messages, tools: list[Any] | None, learned_turns: list[int]
) -> tuple[str, list[Span]]:
    """Returns the whole text, and the span of each learned turn: from after its header, through its stop token."""
    if not chat.has_template:
        text = chat.render(messages, generate=False, tools=tools)
        prompt = chat.render(messages[:1], generate=True)
        return text, [(len(prompt), len(text.rstrip()))]
    prepared = [_prepare(chat, message) if turn in learned_turns else message for turn, message in enumerate(messages)]
    rendered = RenderedConversation(chat, prepared, tools)
    text = ""
    spans = []
    copied_until = 0
    for turn in learned_turns:
        edit = _repair_turn(chat, rendered, turn, messages[turn], prepared[turn])
        text += rendered.text[copied_until : edit.start] + edit.header
        spans.append((len(text), len(text) + len(edit.learned)))
        text += edit.learned
        copied_until = edit.end
    return text + rendered.text[copied_until:], spans


def _prepare(chat: ChatRenderer, message: dict[str, Any]) -> dict[str, Any]:
    """Returns the message with its reasoning where the template takes it, and without a stop token of its own."""
    if stop_token := chat.stop_tokens.trailing(message["content"]):
        message = message | {"content": message["content"].rstrip().removesuffix(stop_token)}
    if chat.reasoning_key:
        return reasoning.move_under_key(message)
    thought, answer = reasoning.split_tagged(message, "")
    if not thought:
        return message
    # Many templates leave out the content of a message with calls, or write it after them.
    has_only_calls = message.get("tool_calls") and not answer.strip()
    return reasoning.with_only_content(message, "" if has_only_calls else _THOUGHT_MARK + answer)


def _repair_turn(
    chat: ChatRenderer, rendered: RenderedConversation, turn: int, message: dict[str, Any], prepared: dict[str, Any]
) -> _TurnEdit:
    """`message` is the turn as the row has it, and `prepared` as the template got it."""
    start, missing_header = rendered.start(turn)
    body_end = rendered.body_end(turn, start)
    edit = _TurnEdit(start, body_end, rendered.text[start:body_end])

    if REASONING in prepared and not rendered.shows_reasoning(turn):
        edit = _render_as_last_turn(edit, rendered.ending_with(turn), turn, missing_header)
    elif not chat.reasoning_key and _has_reasoning(message):
        edit = _insert_thought(edit, rendered, turn, message, has_mark=bool(prepared["content"]))

    has_calls = bool(message.get("tool_calls"))
    if has_calls and chat.stop_tokens.trailing(edit.learned):
        return edit
    stop_end = rendered.stop_end(turn, body_end)
    if stop_end is None:
        return replace(edit, learned=edit.learned + chat.stop_tokens.for_turn(has_calls=has_calls))
    return replace(edit, end=stop_end, learned=edit.learned + rendered.text[body_end:stop_end])


def _has_reasoning(message: dict[str, Any]) -> bool:
    thought, _ = reasoning.split_tagged(message, "")
    return bool(thought)


def _render_as_last_turn(edit: _TurnEdit, shortened: RenderedConversation, turn: int, missing_header: str) -> _TurnEdit:
    """Takes the turn as the template writes it while nothing follows, which is when it keeps the reasoning."""
    if not shortened.shows_reasoning(turn):
        raise _reasoning_lost_error(turn)
    start, still_missing = shortened.start(turn)
    learned = shortened.text[start : shortened.body_end(turn, start)]
    header_growth = len(missing_header) - len(still_missing)  # The last turn's header may be longer or shorter.
    if header_growth < 0:
        return _TurnEdit(edit.start + header_growth, edit.end, learned)
    return _TurnEdit(edit.start, edit.end, learned, header=missing_header[:header_growth])


def _insert_thought(
    edit: _TurnEdit, rendered: RenderedConversation, turn: int, message: dict[str, Any], *, has_mark: bool
) -> _TurnEdit:
    """Puts the message's tagged reasoning in place of `_THOUGHT_MARK`, or else at the start of the turn."""
    if has_mark:
        before, mark, rest = edit.learned.partition(_THOUGHT_MARK)
        if not mark:
            raise _reasoning_lost_error(turn)
    else:
        leading = _EMPTY_THOUGHT.match(edit.learned)
        assert leading, "it matches the empty text"
        before = leading[0]
        rest = edit.learned[leading.end() :]
    # An empty thought gives way to the real one. It may begin within the header.
    empty_thought = _ENDS_WITH_EMPTY_THOUGHT.search(rendered.text, 0, edit.start + len(before))
    assert empty_thought, "it matches the empty text"
    thought_start = empty_thought.start()

    prompt = rendered.prompt(turn)
    thought, _ = reasoning.split_tagged(message, prompt)
    if open_tag := reasoning.trailing_open_tag(prompt):
        learned = reasoning.without_repeated_tag(prompt, thought) + rest
        return _TurnEdit(thought_start, edit.end, learned, header=open_tag)
    start = min(edit.start, thought_start)
    return _TurnEdit(start, edit.end, rendered.text[start:thought_start] + thought + rest)


def _reasoning_lost_error(turn: int) -> UserError:
    return UserError(
        f"the model's chat template leaves out the reasoning of message {turn + 1}; remove the reasoning, or give "
        "another template in spec.model.chatTemplate"
    )
