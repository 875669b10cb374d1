"""What a row says, whatever its shape. Nothing here needs a tokenizer."""

import re
from dataclasses import dataclass
from typing import Any

from nrl_api.errors import UserError
from nrl_trainer.data.layout import CONVERSATIONS, Layout
from nrl_trainer.data.messages import as_text, content_of, not_content, parsed, shared_start, tools_of, transcript
from nrl_trainer.data.table import Row
from nrl_trainer.experience import Messages

EQUAL_SIDES, NO_REPLY = "equal sides", "no reply"


@dataclass(frozen=True)
class Conversation:
    messages: Messages
    tools: list[Any] | None
    learned: list[int]  # Which of the messages.


@dataclass(frozen=True)
class Passage:
    """Text that goes through no template."""

    text: str
    start: int  # It is learned from here on.


@dataclass(frozen=True)
class Shape:
    sides: tuple[Conversation | Passage, ...]  # A prompt, a demonstration, or the chosen and the rejected.
    content: str | Messages = ""  # A prompt's, for rewards and workflows.
    dropped: str | None = None


def shape_of(row: Row, layout: Layout, field: str, *, has_template: bool) -> Shape:
    if layout.text:
        text = as_text(row[layout.text]) or ""
        if not isinstance(text, str):
            raise not_content(text, layout.text)
        return Shape((Passage(text, 0),), dropped=None if text.strip() else NO_REPLY)
    tools = tools_of(row[layout.tools], layout.tools) if layout.tools else None
    if layout.use == "pairs":
        return _pair(row, layout, tools, field, has_template=has_template)
    content = _prompt(row, layout)
    messages = _with_system(_messages(content, "user"), row, layout)
    if layout.use == "demonstrations":
        if isinstance(content, str) and not layout.replies:
            raise UserError(f"this row has no reply to learn; name its column in spec.data.{field}.columns.reply")
        return _demonstration(messages, row, layout, tools)
    while messages and messages[-1]["role"] == "assistant":  # It would give the answer away.
        messages = messages[:-1]
    if not messages:
        raise UserError(f"{layout.prompt} has only the assistant's messages; a prompt needs the user's")
    return Shape(
        (Conversation(messages, tools, []),), messages if layout.system or not isinstance(content, str) else content
    )


def _prompt(row: Row, layout: Layout) -> str | Messages:
    assert layout.prompt
    content = content_of(row[layout.prompt], layout.prompt)
    if not isinstance(content, str):
        return content
    if layout.prompt in CONVERSATIONS and content.lstrip().startswith("["):
        return content_of(parsed(content, layout.prompt), layout.prompt)
    if layout.input and (extra := _text(row, layout.input)):
        content = f"{content}\n\n{extra}" if content.strip() else extra
    if not content.strip():
        raise not_content(content, layout.prompt)
    return content


def _demonstration(messages: Messages, row: Row, layout: Layout, tools: list[Any] | None) -> Shape:
    reply = _messages(_reply(row, layout.replies[0]) if layout.replies else "", "assistant")
    if layout.named_reply and messages[-1]["role"] == "assistant" and len(messages) > 1:
        messages = messages[:-1]
    # A conversation that ends with the assistant's turn is whole, also beside a column that repeats or sums it up.
    whole = messages[-1]["role"] == "assistant" or not layout.replies
    side = _conversation(messages, tools, 0) if whole else _continued(messages, reply, tools)
    return Shape((side,), dropped=None if side.learned else NO_REPLY)


def _pair(row: Row, layout: Layout, tools: list[Any] | None, field: str, *, has_template: bool) -> Shape:
    written = [_reply(row, column) for column in layout.replies]
    sides = [_messages(each, "assistant") for each in written]
    if layout.prompt and not all(side[0]["role"] in ("system", "user") for side in sides):
        prompt = _with_system(_messages(_prompt(row, layout), "user"), row, layout)
        return _compared([_continued(prompt, side, tools) for side in sides])
    chosen, rejected = written
    no_prompt = UserError(
        f"{' and '.join(layout.replies)} do not begin alike, so they imply no prompt; "
        f"name its column in spec.data.{field}.columns.prompt"
    )
    if chosen == rejected or not (chosen and rejected):
        return Shape((), dropped=EQUAL_SIDES if chosen == rejected else NO_REPLY)
    if isinstance(chosen, str) and isinstance(rejected, str):
        sides = [turns for text in (chosen, rejected) if has_template and (turns := transcript(text))]
        if len(sides) < 2:
            shared = shared_start(chosen, rejected)
            if not (words := re.match(r"(?s)(.*\S)\s", shared) or re.match(r"(?s)(.*[^\x00-\x7f])", shared)):
                raise no_prompt
            return Shape((Passage(chosen, words.end(1)), Passage(rejected, words.end(1))))
    sides = [_with_system(side, row, layout) for side in sides]
    # Where one side only goes on from the other, each still needs a turn of its own.
    lead = next((at for at, (a, b) in enumerate(zip(*sides, strict=False)) if a != b), min(map(len, sides)) - 1)
    if not any(each["role"] == "user" for each in sides[0][:lead]):
        raise no_prompt
    return _compared([_conversation(side, tools, lead) for side in sides])


def _compared(sides: list[Conversation]) -> Shape:
    equal, empty = sides[0] == sides[1], not all(side.learned for side in sides)
    return Shape(tuple(sides), dropped=EQUAL_SIDES if equal else NO_REPLY if empty else None)


def _continued(prompt: Messages, reply: Messages, tools: list[Any] | None) -> Conversation:
    """A reply may be saved as the whole conversation, which repeats the prompt."""
    system = prompt[:1] if prompt[0]["role"] == "system" and reply[0]["role"] == "user" else []
    if reply[0]["role"] in ("system", "user"):
        whole = [*system, *reply]
        return _conversation(whole, tools, len(prompt) if whole[: len(prompt)] == prompt else 0)
    return _conversation([*prompt, *reply], tools, len(prompt))


def _conversation(messages: Messages, tools: list[Any] | None, start: int) -> Conversation:
    """A greeting before the user has spoken answers nothing. `weight: 0` is OpenAI's way to leave a turn out."""
    start = max(start, next((at for at, each in enumerate(messages) if each["role"] == "user"), 1))
    turns = [(at, each) for at, each in enumerate(messages) if at >= start and each["role"] == "assistant"]
    says = [at for at, m in turns if m.get("weight") != 0 and (m["content"].strip() or m.get("tool_calls"))]
    return Conversation(messages, tools, says)


def _reply(row: Row, column: str) -> str | Messages:
    return content_of(as_text(row[column]) or "", column)


def _messages(content: str | Messages, role: str) -> Messages:
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def _with_system(messages: Messages, row: Row, layout: Layout) -> Messages:
    system = _text(row, layout.system) if layout.system and messages[0]["role"] != "system" else ""
    return [{"role": "system", "content": system}, *messages] if system else messages


def _text(row: Row, column: str) -> str:
    text = as_text(row[column])
    if not isinstance(text, str | None):
        raise UserError(f"{column} must be text, but is a {type(text).__name__}")
    return text if text and text.strip() else ""
