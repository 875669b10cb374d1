"""A conversation's tokens: all of them at its start, and later only those that the chat template puts between turns."""

import copy
import json
import logging
import re
from functools import cache
from itertools import groupby
from typing import Any

from nrl_api.errors import UserError
from nrl_trainer.data.chat.prerendered import PrerenderedPrompts
from nrl_trainer.data.chat.renderer import ChatRenderer
from nrl_trainer.data.conversations.template_arguments import arguments_of
from nrl_trainer.experience import Messages
from nrl_trainer.models import thinking
from nrl_trainer.rollout.workflows import tool_calls
from nrl_trainer.rollout.workflows.tool_calls import CALL_FORMAT, CLOSING_TAG, OPENING_TAG, ToolCall

log = logging.getLogger(__name__)
ToolSchemas = list[dict[str, Any]]
_PLACEHOLDER = "nrl7f3a9c1e"  # It stands for a completion, to find where that ends in the rendered text.
_TOKEN_BREAK = "nrl5d2b8e4a"  # The text before it and the text after it are tokenized apart.


class TurnTokenizer:
    """Tokenizes a workflow's messages with the model's chat template, and decodes its completions."""

    def __init__(self, chat: ChatRenderer, completion_prefix: str | None, model_name: str) -> None:
        self.prefix = completion_prefix or ""
        self._chat = chat
        self._model_name = model_name
        self._special_tokens = {
            token_id: token.content
            for token_id, token in chat.tokenizer.added_tokens_decoder.items()
            if token_id in chat.stop_tokens.ids or (token.special and token.content not in (OPENING_TAG, CLOSING_TAG))
        }
        self._special_token_pattern = re.compile("|".join(map(re.escape, self._special_tokens.values())) or "(?!)")
        self._prerendered = PrerenderedPrompts(chat)
        self._template_takes_tools = cache(self._check_tool_support)  # Copies share this, so that it warns once.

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

    def between_turns(
        self, before: Messages, after: Messages, tools: ToolSchemas, stop_token: int | None
    ) -> list[int] | None:
        """Returns the tokens from the end of the completion of `before`, through `after`, to the next completion.

        Only the end of what is rendered is used, since a template may rewrite earlier turns. `stop_token` is the one
        with which the model closed its turn, if it did. Returns None if the template hides where a completion ends.
        """
        with_placeholder = [*before, {"role": "assistant", "content": _PLACEHOLDER}]
        parts = self._render([*with_placeholder, *after], tools, generate=True).split(_PLACEHOLDER)
        if len(parts) != 2:
            return None
        tokens = self._encode(parts[1] + self.prefix)
        first_special = next((index for index, token in enumerate(tokens) if self.is_special(token)), None)
        if stop_token is None or first_special is None or self.decode(tokens[:first_special]).strip():
            return tokens
        # A model may have several tokens that close a turn, and any stands for the template's.
        token = tokens[first_special]
        if token == stop_token or token in self._closing_tokens(with_placeholder, tools):
            return tokens[first_special + 1 :]
        return tokens

    def decode(self, tokens: list[int]) -> str:
        """Returns the text without special tokens, but for the marks of thinking."""
        visible = [
            token for token in tokens if not self.is_special(token) or thinking.is_mark(self._special_tokens[token])
        ]
        text: str = self._chat.tokenizer.decode(visible)
        return text

    def opens_thinking(self, prompt: list[int]) -> bool:
        return thinking.opened_by_prompt(self._chat.tokenizer, prompt, self.prefix)

    def is_special(self, token: int) -> bool:
        return token in self._special_tokens

    def _closing_tokens(self, with_placeholder: Messages, tools: ToolSchemas) -> list[int]:
        """Returns what the template puts after the last completion of a conversation."""
        rendered = self._render(with_placeholder, tools, generate=False)
        return self._chat.encode(rendered.rpartition(_PLACEHOLDER)[2])

    def _encode(self, text: str) -> list[int]:
        return [token for part in text.split(_TOKEN_BREAK) for token in self._chat.encode(part)]

    def _escape_special_tokens(self, message: dict[str, Any]) -> dict[str, Any]:
        """Keeps a special token that a message spells out as text, or a tool's result could forge a turn."""
        content = message.get("content")
        if not isinstance(content, str):
            return message
        escaped = self._special_token_pattern.sub(lambda match: match[0][0] + _TOKEN_BREAK + match[0][1:], content)
        return message | {"content": escaped}

    def _render(self, messages: Messages, tools: ToolSchemas, *, generate: bool) -> str:
        messages = [self._escape_special_tokens(message) for message in messages]
        uses_tools = tools or any(message["role"] == "tool" or message.get("tool_calls") for message in messages)
        if uses_tools and not self._template_takes_tools():
            return self._chat.render(_with_tools_as_text(messages, tools), generate=generate)
        return self._chat.render(messages, generate=generate, tools=tools)

    def _check_tool_support(self) -> bool:
        problem = self._tool_support_problem()
        if problem:
            log.warning(
                "The chat template of %s %s, so tools are described in the first user message and called with %s",
                self._model_name,
                problem,
                OPENING_TAG,
            )
        return not problem

    def _tool_support_problem(self) -> str | None:
        """Renders a small conversation with a tool, and returns what the template does wrong with it, if anything."""
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
        function = {"name": "probe", "description": _PLACEHOLDER, "parameters": parameters}
        tools = [{"type": "function", "function": function}]
        call = ToolCall("probe", {"x": "y"}, id="call00000")
        user_message = {"role": "user", "content": "a"}
        call_message = {"role": "assistant", "content": "", "tool_calls": [call.as_dict()]}
        result_message = {"role": "tool", "name": "probe", "tool_call_id": call.id, "content": f"{_PLACEHOLDER}result"}
        try:
            if _PLACEHOLDER not in self._chat.render([user_message], generate=True, tools=tools):
                return "ignores tools"
            rendered = self._chat.render([user_message, call_message], generate=False, tools=tools)
            with_result = [user_message, {"role": "assistant", "content": "b"}, result_message]
            if result_message["content"] not in self._chat.render(with_result, generate=True, tools=tools):
                return "drops the results of tools"
        except UserError:
            return "refuses tools"
        start = rendered.rfind('{"name"')
        call_text = rendered[start : rendered.rfind("}") + 1]
        has_known_format = rendered[:start].rstrip().endswith(OPENING_TAG) or '"parameters"' in call_text
        if has_known_format and tool_calls.parse(call_text)[1] == [ToolCall(call.name, call.arguments)]:
            return None
        return "writes calls in a form that nrl cannot read"


def _with_tools_as_text(messages: Messages, tools: ToolSchemas) -> Messages:
    """Returns the conversation in Hermes' format, with only the user's and the assistant's role."""
    plain_messages: Messages = []
    for are_results, consecutive in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = [f"<tool_response>\n{message['content']}\n</tool_response>" for message in consecutive]
            plain_messages.append({"role": "user", "content": "\n".join(results)})
        else:
            plain_messages += map(_with_calls_as_text, consecutive)
    if not tools:
        return plain_messages
    schemas = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    guide = f"You have these tools:\n{schemas}\nTo call one, write {OPENING_TAG}{CALL_FORMAT}{CLOSING_TAG}\n\n"
    for index, message in enumerate(plain_messages):
        if message["role"] == "user":
            plain_messages[index] = message | {"content": guide + message["content"]}
            return plain_messages
    raise UserError("the model's chat template takes no tools, and no user message is there to describe them")


def _with_calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    if not message.get("tool_calls"):
        return message
    parts = [message["content"]] if message.get("content") else []
    for call in message["tool_calls"]:
        parts.append(f"{OPENING_TAG}{json.dumps(call['function'], ensure_ascii=False)}{CLOSING_TAG}")
    return {"role": message["role"], "content": "\n".join(parts)}
