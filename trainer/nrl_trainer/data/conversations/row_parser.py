"""Parses a row into the conversations or the plain texts that will be tokenized.

    prompts (RL)           ─► one conversation that ends before the assistant's turn
    demonstrations (SFT)   ─► one conversation, or one plain text
    pairs (DPO)            ─► two of either: the chosen and the rejected

A turn is "learned" if its tokens are to be set in `loss_mask`.
"""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from nrl_api.errors import UserError
from nrl_trainer.data.columns.roles import CONVERSATION_COLUMNS, ColumnRoles
from nrl_trainer.data.conversations import loss_flags
from nrl_trainer.data.conversations.content_parts import TOOLS_KEY
from nrl_trainer.data.conversations.messages import content_error, parse_content, parse_history, parse_transcript
from nrl_trainer.data.conversations.reasoning import CLOSE_TAG, REASONING, REASONING_KEYS
from nrl_trainer.data.conversations.template_arguments import ARGUMENTS_COLUMN, arguments_of
from nrl_trainer.data.conversations.tools import Tools, parse_tools, tools_in_other_columns, without_undeclared_nulls
from nrl_trainer.data.table import Row
from nrl_trainer.data.values import as_model_text, common_prefix, parse_json
from nrl_trainer.experience import Messages

# These are reasons for dropping a row. `kubectl nrl data -o json` prints them.
EQUAL_SIDES = "equal sides"
NO_COMPLETION = "no reply"
MASKED = "loss flag"

_HISTORY_COLUMN = "history"
_UP_TO_LAST_SPACE = re.compile(r"(.*\S)\s", re.DOTALL)
_UP_TO_LAST_NON_ASCII = re.compile(r"(.*[^\x00-\x7f])", re.DOTALL)  # Some scripts have no spaces between words.


@dataclass(frozen=True)
class Conversation:
    """Messages that go through the chat template."""

    messages: Messages
    learned_turns: list[int]  # Indices into `messages`.
    tools: Tools | None = None
    template_arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class PlainText:
    """Text that goes through no chat template."""

    text: str
    learned_from: int  # The index of the first character that is learned.


@dataclass(frozen=True)
class ParsedRow:
    """What a row says, whatever its layout."""

    sequences: tuple[Conversation | PlainText, ...]  # A prompt, a demonstration, or the chosen and the rejected.
    content: str | Messages = ""  # The prompt as rewards and workflows get it. Only RL has this.
    dropped: str | None = None  # The reason, if the row is not to be used.
    warnings: tuple[str, ...] = ()

    @property
    def messages(self) -> Messages:
        """The messages of all its conversations."""
        conversations = [sequence for sequence in self.sequences if isinstance(sequence, Conversation)]
        return [message for conversation in conversations for message in conversation.messages]


def parse_row(row: Row, roles: ColumnRoles, field: str, *, has_template: bool) -> ParsedRow:
    """Parses a row of the data set `spec.data.<field>`. `has_template` says whether the model has a chat template."""
    if roles.text:
        parsed = _parse_plain_text(row[roles.text], roles.text)
    elif roles.use == "pairs":
        parsed = _parse_pair(row, roles, field, has_template=has_template)
    elif roles.use == "demonstrations":
        parsed = _parse_demonstration(row, roles, field)
    else:
        parsed = _parse_rl_prompt(row, roles)
    sequences = tuple(_with_tools_and_arguments(sequence, row, roles) for sequence in parsed.sequences)
    parsed = replace(parsed, sequences=sequences)
    return parsed if roles.use == "prompts" else _apply_row_flags(parsed, row, roles)


def other_used_columns(row: Row) -> tuple[str, ...]:
    """Returns the columns without a role that still go into this row's conversation."""
    return (ARGUMENTS_COLUMN,) if _history(row) is None else (ARGUMENTS_COLUMN, _HISTORY_COLUMN)


def _parse_plain_text(value: Any, column: str) -> ParsedRow:
    text = as_model_text(value) or ""
    if not isinstance(text, str):
        raise content_error(text, column)
    return ParsedRow((PlainText(text, 0),), dropped=None if text.strip() else NO_COMPLETION)


def _parse_rl_prompt(row: Row, roles: ColumnRoles) -> ParsedRow:
    content = _read_prompt(row, roles)
    messages = _with_system_and_history(_as_messages(content, "user"), row, roles)
    while messages and messages[-1]["role"] == "assistant":  # It would give the answer away.
        messages = messages[:-1]
    if not messages:
        raise UserError(f"{roles.prompt} has only the assistant's messages; a prompt needs the user's")
    stays_text = isinstance(content, str) and not roles.system and len(messages) == 1
    return ParsedRow((Conversation(messages, []),), content if stays_text else messages)


def _parse_demonstration(row: Row, roles: ColumnRoles, field: str) -> ParsedRow:
    content = _read_prompt(row, roles)
    if isinstance(content, str) and not roles.completions:
        raise UserError(f"this row has no completion to learn; name its column in spec.data.{field}.columns.reply")
    messages = loss_flags.apply_mask_column(_as_messages(content, "user"), row)
    messages = _with_system_and_history(messages, row, roles)
    if [message["role"] for message in messages] == ["assistant"]:  # This is ms-swift's form of plain text.
        parsed = _parse_plain_text(messages[0]["content"], "content")
        return replace(parsed, dropped=MASKED) if loss_flags.is_masked(messages[0]) else parsed

    completion = _as_messages(_read_completion(row, roles.completions[0]) if roles.completions else "", "assistant")
    if roles.completion_is_explicit and messages[-1]["role"] == "assistant" and len(messages) > 1:
        messages = messages[:-1]
    if roles.completions and not _is_complete(messages, completion, roles):
        conversation = _join(messages, _with_reasoning_column(completion, row))
        if _history(row):  # LLaMA-Factory and ms-swift learn the earlier completions too.
            conversation = _learn_from(conversation.messages, 0)
    else:
        conversation = _learn_from(_with_reasoning_column(messages, row), 0)
    return ParsedRow((conversation,), dropped=_why_nothing_is_learned(conversation))


def _is_complete(messages: Messages, completion: Messages, roles: ColumnRoles) -> bool:
    """Whether the conversation needs no completion added, because it ends with the assistant's turn.

    A column beside it then only repeats that turn or sums it up. Only in TRL's layout does the completion follow
    whatever the prompt ends with.
    """
    is_trl_layout = roles.prompt == "prompt" and roles.completions == ("completion",)
    continues = is_trl_layout and completion[-1]["content"].strip() not in messages[-1]["content"]
    return messages[-1]["role"] == "assistant" and not continues


def _parse_pair(row: Row, roles: ColumnRoles, field: str, *, has_template: bool) -> ParsedRow:
    chosen, rejected = (_read_completion(row, column) for column in roles.completions)
    sides = [_as_messages(chosen, "assistant"), _as_messages(rejected, "assistant")]
    sides_with_prompt = [side for side in sides if side[0]["role"] in ("system", "user")]
    if roles.has_prompt and len(sides_with_prompt) < 2:
        prompt = _with_system_and_history(_as_messages(_read_prompt(row, roles), "user"), row, roles)
        return _as_pair([_join(prompt, side) for side in sides])
    if len(sides_with_prompt) == 1:
        return _pair_with_prompt_of(sides_with_prompt[0], sides, row, roles)

    # From here on, the prompt is what both sides begin with.
    if chosen == rejected:
        return ParsedRow((), dropped=EQUAL_SIDES)
    if not chosen or not rejected:
        return ParsedRow((), dropped=NO_COMPLETION)
    if isinstance(chosen, str) and isinstance(rejected, str):
        sides = list(filter(None, map(parse_transcript, (chosen, rejected)))) if has_template else []
        if len(sides) < 2:
            return _pair_of_plain_texts(chosen, rejected, roles, field)
    return _pair_of_conversations([_with_system_and_history(side, row, roles) for side in sides], roles, field)


def _pair_with_prompt_of(full_side: Messages, sides: list[Messages], row: Row, roles: ColumnRoles) -> ParsedRow:
    """As in ms-swift, one side is a conversation, and the other replaces all that follows its last user message."""
    prompt_length = 1 + max(_indices_of_role(full_side, "user"), default=0)
    prompt = _with_system_and_history(full_side[:prompt_length], row, roles)
    completions = [side[prompt_length:] if side is full_side else side for side in sides]
    return _as_pair([_learn_from([*prompt, *completion], len(prompt)) for completion in completions])


def _pair_of_plain_texts(chosen: str, rejected: str, roles: ColumnRoles, field: str) -> ParsedRow:
    """The prompt is the whole words with which both texts begin."""
    shared = common_prefix(chosen, rejected)
    prompt = _UP_TO_LAST_SPACE.match(shared) or _UP_TO_LAST_NON_ASCII.match(shared)
    if not prompt:
        raise _no_prompt_error(roles, field)
    return ParsedRow((PlainText(chosen, prompt.end(1)), PlainText(rejected, prompt.end(1))))


def _pair_of_conversations(sides: list[Messages], roles: ColumnRoles, field: str) -> ParsedRow:
    """The prompt is the messages with which both sides begin."""
    chosen, rejected = sides
    shorter_length = min(len(chosen), len(rejected))
    differences = (index for index in range(shorter_length) if chosen[index] != rejected[index])
    # Where one side only goes on from the other, each still needs a turn of its own.
    prompt_length = next(differences, shorter_length - 1)
    if not _indices_of_role(chosen[:prompt_length], "user"):
        raise _no_prompt_error(roles, field)
    return _as_pair([_learn_from(side, prompt_length) for side in sides])


def _no_prompt_error(roles: ColumnRoles, field: str) -> UserError:
    return UserError(
        f"{' and '.join(roles.completions)} do not begin alike, so they imply no prompt; "
        f"name its column in spec.data.{field}.columns.prompt"
    )


def _as_pair(conversations: list[Conversation]) -> ParsedRow:
    chosen, rejected = conversations
    if chosen == rejected:
        return ParsedRow((chosen, rejected), dropped=EQUAL_SIDES)
    return ParsedRow((chosen, rejected), dropped=_why_nothing_is_learned(chosen) or _why_nothing_is_learned(rejected))


def _why_nothing_is_learned(conversation: Conversation) -> str | None:
    """Returns the reason for dropping a conversation, or None if it has a turn to learn."""
    if conversation.learned_turns:
        return None
    turns = (message for message in conversation.messages if message["role"] == "assistant")
    return MASKED if any(map(loss_flags.is_masked, turns)) else NO_COMPLETION


def _join(prompt: Messages, completion: Messages) -> Conversation:
    """Puts a completion after its prompt. It may be saved as the whole conversation, which repeats the prompt."""
    if completion[0]["role"] not in ("system", "user"):
        return _learn_from([*prompt, *completion], len(prompt))
    messages = completion
    if prompt[0]["role"] == "system" and completion[0]["role"] == "user":
        messages = [prompt[0], *completion]
    repeats_prompt = messages[: len(prompt)] == prompt
    return _learn_from(messages, len(prompt) if repeats_prompt else 0)


def _learn_from(messages: Messages, start: int) -> Conversation:
    """Returns a conversation in which the assistant's turns from `start` on are learned."""
    # A greeting before the user has spoken answers nothing.
    start = max(start, min(_indices_of_role(messages, "user"), default=1))
    return Conversation(messages, [index for index in range(start, len(messages)) if _is_learnable(messages[index])])


def _is_learnable(message: dict[str, Any]) -> bool:
    says_something = message["content"].strip() or message.get("tool_calls") or REASONING in message
    return message["role"] == "assistant" and bool(says_something) and not loss_flags.is_masked(message)


def _with_tools_and_arguments(
    sequence: Conversation | PlainText, row: Row, roles: ColumnRoles
) -> Conversation | PlainText:
    if isinstance(sequence, PlainText):
        return sequence
    in_column = parse_tools(row[roles.tools], roles.tools) if roles.tools else None
    in_messages = [tool for message in sequence.messages for tool in message.get(TOOLS_KEY, ())]
    tools = in_column or in_messages or tools_in_other_columns(row)
    messages = without_undeclared_nulls(sequence.messages, tools)
    return Conversation(messages, sequence.learned_turns, tools, arguments_of(row))


def _apply_row_flags(parsed: ParsedRow, row: Row, roles: ColumnRoles) -> ParsedRow:
    """Drops a row whose columns flag all of it out of the loss, and warns of flags that have no effect."""
    rendered_columns = roles.rendered
    flags = {name: value for name, value in row.items() if name not in rendered_columns}
    if roles.use == "pairs" or roles.text:  # Neither has one completion that a label could judge.
        flags.pop("label", None)
    if loss_flags.is_masked(flags) or loss_flags.is_undesirable(flags, has_answer="answer" in rendered_columns):
        sequences = tuple(
            replace(sequence, learned_turns=[]) if isinstance(sequence, Conversation) else sequence
            for sequence in parsed.sequences
        )
        return ParsedRow(sequences, dropped=MASKED)
    return replace(parsed, warnings=tuple(loss_flags.ignored_flag_warnings(parsed.messages, flags)))


def _with_reasoning_column(messages: Messages, row: Row) -> Messages:
    """Gives a column of reasoning to the last message, if that is the assistant's and has none of its own."""
    cells = (row.get(column) for column in REASONING_KEYS)
    thought = next((cell for cell in cells if isinstance(cell, str) and cell.strip()), None)
    last = messages[-1]
    if not thought or last["role"] != "assistant" or not last["content"]:
        return messages
    if REASONING in last or CLOSE_TAG in last["content"]:
        return messages
    if any(thought.strip() in message["content"] for message in messages):
        return messages
    return [*messages[:-1], last | {REASONING: thought}]


def _with_system_and_history(messages: Messages, row: Row, roles: ColumnRoles) -> Messages:
    """Returns the messages after the system prompt and the earlier turns that the row has in other columns."""
    history_start = 1 if messages[0]["role"] == "system" else 0
    history = _history(row) or []
    if messages[history_start:][: len(history)] != history:
        messages = [*messages[:history_start], *history, *messages[history_start:]]
    if roles.system and messages[0]["role"] != "system" and (system_prompt := _read_text(row, roles.system)):
        return [{"role": "system", "content": system_prompt}, *messages]
    return messages


def _read_prompt(row: Row, roles: ColumnRoles) -> str | Messages:
    if roles.prompt_template:
        text = roles.prompt_template.fill(row)
        if not text.strip():
            raise UserError("the columns of promptTemplate are empty in this row; fill them in, or remove the row")
        return text
    assert roles.prompt, "a set without a prompt is plain text or pairs"
    content = parse_content(row[roles.prompt], roles.prompt)
    if not isinstance(content, str):
        return content
    if roles.prompt in CONVERSATION_COLUMNS and content.lstrip().startswith("["):
        return parse_content(parse_json(content, roles.prompt), roles.prompt)
    if roles.input and (input_text := _read_text(row, roles.input)):
        content = f"{content}\n\n{input_text}" if content.strip() else input_text
    if not content.strip():
        raise content_error(content, roles.prompt)
    return content


def _read_completion(row: Row, column: str) -> str | Messages:
    return parse_content(as_model_text(row[column]) or "", column)


def _read_text(row: Row, column: str) -> str:
    """Returns the text of a cell, which is empty if the cell is blank."""
    text = as_model_text(row[column])
    if not isinstance(text, str | None):
        raise UserError(f"{column} must be text, but is a {type(text).__name__}")
    return text if text and text.strip() else ""


def _history(row: Row) -> Messages | None:
    return parse_history(row.get(_HISTORY_COLUMN), _HISTORY_COLUMN)


def _as_messages(content: str | Messages, role: str) -> Messages:
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def _indices_of_role(messages: Messages, role: str) -> list[int]:
    return [index for index, message in enumerate(messages) if message["role"] == role]
