"""What a row says, whatever its shape. Nothing here needs a tokenizer."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from nrl_api.errors import UserError
from nrl_trainer.data.columns.roles import CONVERSATIONS, ColumnRoles
from nrl_trainer.data.conversations import loss_flags
from nrl_trainer.data.conversations.content_parts import OFFERED_TOOLS
from nrl_trainer.data.conversations.messages import content_of, history_of, not_content, shared_start, transcript
from nrl_trainer.data.conversations.reasoning import CLOSE_TAG, REASONING, REASONING_KEYS
from nrl_trainer.data.conversations.template_arguments import COLUMN, arguments_of
from nrl_trainer.data.conversations.tools import Tools, tools_elsewhere, tools_of, without_foreign_nulls
from nrl_trainer.data.table import Row
from nrl_trainer.data.values import for_the_model, parsed
from nrl_trainer.experience import Messages

EQUAL_SIDES = "equal sides"
NO_REPLY = "no reply"
MASKED = "loss flag"
_HISTORY = "history"


@dataclass(frozen=True)
class Conversation:
    messages: Messages
    learned: list[int]  # Which of the messages.
    tools: Tools | None = None
    template_arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class PlainText:
    """Text that goes through no template."""

    text: str
    start: int  # It is learned from here on.


@dataclass(frozen=True)
class ParsedRow:
    sequences: tuple[Conversation | PlainText, ...]  # A prompt, a demonstration, or the chosen and the rejected.
    content: str | Messages = ""  # A prompt's, for rewards and workflows.
    dropped: str | None = None
    warnings: tuple[str, ...] = ()


def parse_row(row: Row, roles: ColumnRoles, field: str, *, has_template: bool) -> ParsedRow:
    if roles.text:
        shape = _text_alone(row[roles.text], roles.text)
    elif roles.use == "pairs":
        shape = _pair(row, roles, field, has_template=has_template)
    elif roles.use == "demonstrations":
        shape = _demonstration(row, roles, field)
    else:
        shape = _prompt_alone(row, roles)
    shape = replace(shape, sequences=tuple(_with_settings(side, row, roles) for side in shape.sequences))
    return shape if roles.use == "prompts" else _with_row_flags(shape, row, roles)


def consumed_columns(row: Row) -> tuple[str, ...]:
    """The columns beside the layout's that shape this row's conversation."""
    return (COLUMN,) if _history(row) is None else (COLUMN, _HISTORY)


def _text_alone(value: Any, column: str) -> ParsedRow:
    text = for_the_model(value) or ""
    if not isinstance(text, str):
        raise not_content(text, column)
    return ParsedRow((PlainText(text, 0),), dropped=None if text.strip() else NO_REPLY)


def _prompt_alone(row: Row, roles: ColumnRoles) -> ParsedRow:
    content = _prompt(row, roles)
    messages = _in_context(_messages(content, "user"), row, roles)
    while messages and messages[-1]["role"] == "assistant":  # It would give the answer away.
        messages = messages[:-1]
    if not messages:
        raise UserError(f"{roles.prompt} has only the assistant's messages; a prompt needs the user's")
    stays_text = isinstance(content, str) and not roles.system and len(messages) == 1
    return ParsedRow((Conversation(messages, []),), content if stays_text else messages)


def _prompt(row: Row, roles: ColumnRoles) -> str | Messages:
    if roles.prompt_template:
        if not (text := roles.prompt_template.filled(row)).strip():
            raise UserError("the columns of promptTemplate are empty in this row; fill them in, or remove the row")
        return text
    assert roles.prompt
    content = content_of(row[roles.prompt], roles.prompt)
    if not isinstance(content, str):
        return content
    if roles.prompt in CONVERSATIONS and content.lstrip().startswith("["):
        return content_of(parsed(content, roles.prompt), roles.prompt)
    if roles.input and (extra := _text(row, roles.input)):
        content = f"{content}\n\n{extra}" if content.strip() else extra
    if not content.strip():
        raise not_content(content, roles.prompt)
    return content


def _demonstration(row: Row, roles: ColumnRoles, field: str) -> ParsedRow:
    content = _prompt(row, roles)
    if isinstance(content, str) and not roles.replies:
        raise UserError(f"this row has no reply to learn; name its column in spec.data.{field}.columns.reply")
    own = loss_flags.with_row_mask(_messages(content, "user"), row)
    messages = _in_context(own, row, roles)
    if [message["role"] for message in messages] == ["assistant"]:  # ms-swift's form of plain text.
        shape = _text_alone(messages[0]["content"], "content")
        return replace(shape, dropped=MASKED) if loss_flags.is_masked(messages[0]) else shape
    reply = _messages(_reply(row, roles.replies[0]) if roles.replies else "", "assistant")
    if roles.named_reply and messages[-1]["role"] == "assistant" and len(messages) > 1:
        messages = messages[:-1]
    if roles.replies and not _is_whole(messages, reply, roles):
        side = _continued(messages, _with_reasoning(reply, row))
        if _history(row):  # LLaMA-Factory and ms-swift learn the earlier replies too.
            side = _conversation(side.messages, 0)
    else:
        side = _conversation(_with_reasoning(messages, row), 0)
    return ParsedRow((side,), dropped=_why_unlearned(side))


def _is_whole(messages: Messages, reply: Messages, roles: ColumnRoles) -> bool:
    """A conversation that ends with the assistant's turn is, also beside a column that repeats or sums it up.

    Only in TRL's layout does the completion follow whatever the prompt ends with.
    """
    is_trls = (roles.prompt, roles.replies) == ("prompt", ("completion",))
    goes_on = is_trls and reply[-1]["content"].strip() not in messages[-1]["content"]
    return messages[-1]["role"] == "assistant" and not goes_on


def _pair(row: Row, roles: ColumnRoles, field: str, *, has_template: bool) -> ParsedRow:
    written = [_reply(row, column) for column in roles.replies]
    sequences = [_messages(reply, "assistant") for reply in written]
    conversations = [side for side in sequences if side[0]["role"] in ("system", "user")]
    if roles.has_prompt and len(conversations) < 2:
        prompt = _in_context(_messages(_prompt(row, roles), "user"), row, roles)
        return _compared([_continued(prompt, side) for side in sequences])
    if len(conversations) == 1:  # As in ms-swift, the other side replaces all that follows the last user message.
        (whole,) = conversations
        last_asked = max((at for at, message in enumerate(whole) if message["role"] == "user"), default=0)
        prompt = _in_context(whole[: last_asked + 1], row, roles)
        replies = [side[last_asked + 1 :] if side is whole else side for side in sequences]
        return _compared([_conversation([*prompt, *reply], len(prompt)) for reply in replies])
    chosen, rejected = written
    no_prompt = UserError(
        f"{' and '.join(roles.replies)} do not begin alike, so they imply no prompt; "
        f"name its column in spec.data.{field}.columns.prompt"
    )
    if chosen == rejected or not (chosen and rejected):
        return ParsedRow((), dropped=EQUAL_SIDES if chosen == rejected else NO_REPLY)
    if isinstance(chosen, str) and isinstance(rejected, str):
        sequences = [turns for text in (chosen, rejected) if has_template and (turns := transcript(text))]
        if len(sequences) < 2:
            shared = shared_start(chosen, rejected)
            if not (words := re.match(r"(?s)(.*\S)\s", shared) or re.match(r"(?s)(.*[^\x00-\x7f])", shared)):
                raise no_prompt
            return ParsedRow((PlainText(chosen, words.end(1)), PlainText(rejected, words.end(1))))
    sequences = [_in_context(side, row, roles) for side in sequences]
    # Where one side only goes on from the other, each still needs a turn of its own.
    lead = next((at for at, (a, b) in enumerate(zip(*sequences, strict=False)) if a != b), min(map(len, sequences)) - 1)
    if not any(message["role"] == "user" for message in sequences[0][:lead]):
        raise no_prompt
    return _compared([_conversation(side, lead) for side in sequences])


def _compared(sequences: list[Conversation]) -> ParsedRow:
    chosen, rejected = sequences
    dropped = EQUAL_SIDES if chosen == rejected else _why_unlearned(chosen) or _why_unlearned(rejected)
    return ParsedRow((chosen, rejected), dropped=dropped)


def _why_unlearned(side: Conversation) -> str | None:
    if side.learned:
        return None
    turns = (message for message in side.messages if message["role"] == "assistant")
    return MASKED if any(map(loss_flags.is_masked, turns)) else NO_REPLY


def _continued(prompt: Messages, reply: Messages) -> Conversation:
    """A reply may be saved as the whole conversation, which repeats the prompt."""
    system = prompt[:1] if prompt[0]["role"] == "system" and reply[0]["role"] == "user" else []
    if reply[0]["role"] in ("system", "user"):
        whole = [*system, *reply]
        return _conversation(whole, len(prompt) if whole[: len(prompt)] == prompt else 0)
    return _conversation([*prompt, *reply], len(prompt))


def _conversation(messages: Messages, start: int) -> Conversation:
    """The assistant's turns from `start` on are learned. A greeting before the user has spoken answers nothing."""
    start = max(start, next((at for at, message in enumerate(messages) if message["role"] == "user"), 1))
    return Conversation(messages, [at for at in range(start, len(messages)) if _is_learned(messages[at])])


def _is_learned(message: dict[str, Any]) -> bool:
    says_something = message["content"].strip() or message.get("tool_calls") or REASONING in message
    return message["role"] == "assistant" and bool(says_something) and not loss_flags.is_masked(message)


def _with_settings(side: Conversation | PlainText, row: Row, roles: ColumnRoles) -> Conversation | PlainText:
    """The side with the row's tools and template arguments."""
    if isinstance(side, PlainText):
        return side
    in_column = tools_of(row[roles.tools], roles.tools) if roles.tools else None
    in_messages = [tool for message in side.messages for tool in message.get(OFFERED_TOOLS, ())]
    tools = in_column or in_messages or tools_elsewhere(row)
    return Conversation(without_foreign_nulls(side.messages, tools), side.learned, tools, arguments_of(row))


def _with_row_flags(shape: ParsedRow, row: Row, roles: ColumnRoles) -> ParsedRow:
    flags = {name: value for name, value in row.items() if name not in roles.rendered}
    if roles.use == "pairs" or roles.text:  # Neither has one reply that a label could judge.
        flags.pop("label", None)
    if loss_flags.is_masked(flags) or loss_flags.is_undesirable(flags, has_answer="answer" in roles.rendered):
        sequences = (replace(side, learned=[]) if isinstance(side, Conversation) else side for side in shape.sequences)
        return ParsedRow(tuple(sequences), dropped=MASKED)
    messages = [message for side in shape.sequences if isinstance(side, Conversation) for message in side.messages]
    return replace(shape, warnings=tuple(loss_flags.warnings(messages, flags)))


def _with_reasoning(messages: Messages, row: Row) -> Messages:
    """A column of reasoning belongs to the last reply, unless that has its own."""
    thoughts = (row.get(column) for column in REASONING_KEYS)
    thought = next((thought for thought in thoughts if isinstance(thought, str) and thought.strip()), None)
    last = messages[-1]
    if not thought or last["role"] != "assistant" or REASONING in last or CLOSE_TAG in last["content"]:
        return messages
    is_shown_already = any(thought.strip() in message["content"] for message in messages)
    return messages if is_shown_already or not last["content"] else [*messages[:-1], last | {REASONING: thought}]


def _reply(row: Row, column: str) -> str | Messages:
    return content_of(for_the_model(row[column]) or "", column)


def _messages(content: str | Messages, role: str) -> Messages:
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def _in_context(messages: Messages, row: Row, roles: ColumnRoles) -> Messages:
    """The messages after the system prompt and the earlier turns that the row has in other columns."""
    system_messages = 1 if messages[0]["role"] == "system" else 0
    history = _history(row) or []
    if messages[system_messages:][: len(history)] != history:
        messages = [*messages[:system_messages], *history, *messages[system_messages:]]
    system = _text(row, roles.system) if roles.system and messages[0]["role"] != "system" else ""
    return [{"role": "system", "content": system}, *messages] if system else messages


def _history(row: Row) -> Messages | None:
    return history_of(row.get(_HISTORY), _HISTORY)


def _text(row: Row, column: str) -> str:
    text = for_the_model(row[column])
    if not isinstance(text, str | None):
        raise UserError(f"{column} must be text, but is a {type(text).__name__}")
    return text if text and text.strip() else ""
