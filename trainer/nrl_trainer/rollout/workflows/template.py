"""A conversation's tokens: all of them at its start, and later only those that the chat template puts between turns."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from nrl_trainer.data.chat.channels import Channels
from nrl_trainer.data.chat.completion_text import CompletionDecoder
from nrl_trainer.data.chat.prerendered import PrerenderedPrompts
from nrl_trainer.data.chat.renderer import ChatRenderer
from nrl_trainer.data.conversations.template_arguments import arguments_of
from nrl_trainer.experience import Messages
from nrl_trainer.models import thinking
from nrl_trainer.rollout.workflows.call_forms import CLOSING_TAG, OPENING_TAG
from nrl_trainer.rollout.workflows.tool_calls import CallParser, ToolCall, ToolSchemas
from nrl_trainer.rollout.workflows.tool_support import find_tool_support, with_a_call_for_each_result

_PLACEHOLDER = "nrl7f3a9c1e"  # It stands for a completion, to find where that ends in the rendered text.
_PLACEHOLDER_MESSAGE = {"role": "assistant", "content": _PLACEHOLDER}
_TOKEN_BREAK = "nrl5d2b8e4a"  # The text before it and the text after it are tokenized apart.


@dataclass(frozen=True)
class TurnEnd:
    """What ended a completion. A truncated one has neither."""

    stop_token: int | None  # The one with which the model closed its turn.
    stop_string: str | None


class TurnTokenizer:
    """Tokenizes a workflow's messages with the model's chat template, and decodes its completions."""

    def __init__(
        self, chat: ChatRenderer, completion_prefix: str | None, model_name: str, max_length: int | None = None
    ) -> None:
        """Of a text with far more than `max_length` tokens, only a start that is also past it gets tokenized."""
        self._max_length = max_length
        self.prefix = completion_prefix or ""
        self._chat = chat
        self._channels = Channels(str(chat.tokenizer.chat_template))
        self._decoder = CompletionDecoder(chat.tokenizer, (), self.prefix)
        self._special_tokens = {
            token_id: token.content
            for token_id, token in chat.tokenizer.added_tokens_decoder.items()
            if token_id in chat.stop_tokens.ids or (token.special and token.content not in (OPENING_TAG, CLOSING_TAG))
        }
        self._special_token_pattern = re.compile("|".join(map(re.escape, self._special_tokens.values())) or "(?!)")
        self._prerendered = PrerenderedPrompts(chat)
        # Only a run with tools probes for them. Copies share this, so that it warns once.
        self._tool_support = cache(partial(find_tool_support, chat, model_name))

    @property
    def call_parser(self) -> CallParser:
        return self._tool_support().parser

    @property
    def vocab_size(self) -> int:
        return len(self._chat.tokenizer)

    def for_row(self, columns: dict[str, Any]) -> "TurnTokenizer":
        """Returns a copy with the row's own template arguments, or itself if the row has none."""
        if not (arguments := arguments_of(columns)):
            return self
        variant = copy.copy(self)
        variant._chat = self._chat.with_arguments(arguments)
        return variant

    def is_prerendered(self, messages: Messages) -> bool:
        """Whether a row's prompt has been through the chat template already."""
        return len(messages) == 1 and self._prerendered.prompt(messages[0]["content"]) is not None

    def first_turn(self, messages: Messages, tools: ToolSchemas) -> list[int]:
        """Returns the tokens of a new conversation, up to where the model's completion begins."""
        return self._encode(self._render(messages, tools, generate=True) + self.prefix)

    def between_turns(self, messages: Messages, num_known: int, tools: ToolSchemas, end: TurnEnd) -> list[int] | None:
        """Returns the tokens from the end of the completion that is message number `num_known`, to the next completion.

        Only the end of what is rendered is used, since a template may rewrite earlier turns. Returns None if the
        template hides where a completion ends.
        """
        before = list(map(_with_some_content, messages[: num_known - 1]))
        turn, *after = messages[num_known - 1 :]
        if after[0]["role"] == "tool" and self._tool_support().results_need_calls:
            text = self._text_after_calls(before, turn, after, tools, end.stop_string)
        else:
            parts = self._render([*before, _PLACEHOLDER_MESSAGE, *after], tools, generate=True).split(_PLACEHOLDER)
            text = parts[1] if len(parts) == 2 else None
        if text is None:
            return None
        tokens = self._encode(text + self.prefix)
        first_special = next((index for index, token in enumerate(tokens) if token in self._special_tokens), None)
        if end.stop_token is None or first_special is None or self.decode(tokens[:first_special], []).strip():
            return tokens
        # A model may have several tokens that close a turn, and any stands for the template's.
        token = tokens[first_special]
        if token == end.stop_token or token in self._closing_tokens(before, tools):
            return tokens[first_special + 1 :]
        return tokens

    def decode(self, tokens: Sequence[int], tools: ToolSchemas) -> str:
        """Returns the text without special tokens, but for the marks of thinking, of channels and of tool calls."""
        text: str = self._chat.tokenizer.decode([token for token in tokens if not self.is_hidden(token, tools)])
        return text

    def completion_text(self, decoded: str) -> str:
        """Returns a completion as workflows and rewards get it: after the prefix, and with its thinking in tags."""
        return self._channels.as_think_tags(self.prefix + decoded)

    def text_after(self, prompt: Sequence[int], completion: Sequence[int]) -> str:
        """Does as `completion_text` for a prompt that nrl did not write, and that may lack the prefix."""
        has_prefix = self.prefix and self.decode(prompt[-len(self.prefix.encode()) :], []).endswith(self.prefix)
        return self._channels.as_think_tags((self.prefix if has_prefix else "") + self.decode(completion, []))

    def opens_thinking(self, prompt: Sequence[int]) -> bool:
        return self._decoder.starts_in_thinking(prompt)

    def is_hidden(self, token: int, tools: ToolSchemas) -> bool:
        """Whether decoding drops a token. Such a token at the end of a completion has closed the turn."""
        text = self._special_tokens.get(token)
        if text is None or thinking.is_mark(text):
            return False
        call_marks = self.call_parser.form.marks if tools else ()
        return token in self._chat.stop_tokens.ids or text not in (*self._channels.marks, *call_marks)

    def _text_after_calls(
        self, before: Messages, turn: dict[str, Any], after: Messages, tools: ToolSchemas, stop_string: str | None
    ) -> str | None:
        """Returns what the template writes after the calls of a turn, whose results `after` begins with."""
        calls = with_a_call_for_each_result([turn, *after])[0]["tool_calls"]
        placeholders = [
            ToolCall(call["function"]["name"], {"x": _PLACEHOLDER}, id=call.get("id", "")) for call in calls
        ]
        message = {"role": "assistant", "content": "", "tool_calls": [call.as_dict() for call in placeholders]}
        _, placeholder, text = self._render([*before, message, *after], tools, generate=True).rpartition(_PLACEHOLDER)
        if not placeholder:
            return None
        stop_token = self._chat.stop_tokens.pattern.search(text)
        end = self.call_parser.form.end_of_call(text[: stop_token.start()] if stop_token else text)
        # If the model was stopped at an inner closing mark, the outer ones are written for it.
        unwritten = text[:end].partition(stop_string)[2] if stop_string else ""
        return unwritten + text[end:]

    def _closing_tokens(self, before: Messages, tools: ToolSchemas) -> list[int]:
        """Returns what the template puts after the last completion of a conversation."""
        rendered = self._render([*before, _PLACEHOLDER_MESSAGE], tools, generate=False)
        return self._chat.encode(rendered.rpartition(_PLACEHOLDER)[2])

    def _encode(self, text: str) -> list[int]:
        if self._max_length:
            spaced = text.replace(_TOKEN_BREAK, " ")
            start = self._chat.truncate_if_huge(spaced, self._max_length)
            text = start if len(start) < len(spaced) else text
        return [token for part in text.split(_TOKEN_BREAK) for token in self._chat.encode(part)]

    def _escape_special_tokens(self, value: Any) -> Any:
        """Keeps a special token that a message spells out as text, or a tool's result could forge a turn."""
        if isinstance(value, str):
            return self._special_token_pattern.sub(lambda match: match[0][0] + _TOKEN_BREAK + match[0][1:], value)
        if isinstance(value, list):
            return list(map(self._escape_special_tokens, value))
        if isinstance(value, dict):
            return {self._escape_special_tokens(key): self._escape_special_tokens(item) for key, item in value.items()}
        return value

    def _render(self, messages: Messages, tools: ToolSchemas, *, generate: bool) -> str:
        messages = self._escape_special_tokens(messages)
        if tools or any(message["role"] == "tool" or message.get("tool_calls") for message in messages):
            messages, tools = self._tool_support().adapt(messages, tools)
        messages = list(map(self._channels.with_reasoning_apart, messages))
        return self._chat.render(messages, generate=generate, tools=tools)


def _with_some_content(message: dict[str, Any]) -> dict[str, Any]:
    """Fills in an empty completion, which Mistral's templates refuse. The text of earlier turns is not used."""
    is_empty = message["role"] == "assistant" and not message.get("content") and not message.get("tool_calls")
    return message | {"content": "."} if is_empty else message
