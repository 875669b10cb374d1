"""Finds out what a chat template needs of a message, by rendering small conversations with a mark in them."""

import json
from dataclasses import dataclass
from typing import Any, Protocol

from nrl_api.errors import UserError
from nrl_trainer.data.conversations.reasoning import REASONING_KEYS
from nrl_trainer.experience import Messages

MARK = "Xq7nrl0MARK9zW"  # No row or template has this text, so it can be found again in what is rendered.
USER_MESSAGE = {"role": "user", "content": "a"}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
TOOLS = [{"type": "function", "function": {"name": "probe", "description": "x", "parameters": _PARAMETERS}}]
# Mistral's templates take only ids of nine characters.
CALL = {"id": "call00000", "type": "function", "function": {"name": "probe", "arguments": {"x": MARK}}}


class RenderFn(Protocol):
    """A function that applies a chat template."""

    def __call__(self, messages: Messages, *, generate: bool, tools: list[Any] | None = None) -> str: ...


@dataclass(frozen=True)
class ToolCallFormat:
    """How a template takes a message with tool calls."""

    arguments_as_text: bool = False
    empty_content: str | None = ""

    def convert(self, message: dict[str, Any]) -> dict[str, Any]:
        calls = message["tool_calls"]
        if self.arguments_as_text:
            calls = [_with_text_arguments(call) for call in calls]
        return message | {"content": message.get("content") or self.empty_content, "tool_calls": calls}


def try_render(render: RenderFn, messages: Messages, *, generate: bool = False, tools: list[Any] | None = None) -> str:
    """Returns the text of a probe, which is empty if the template refuses it."""
    try:
        return render(messages, generate=generate, tools=tools)
    except UserError:
        return ""


def find_tool_call_format(render: RenderFn) -> ToolCallFormat:
    """Returns the first format in which the arguments come out complete, and not in Python's spelling."""
    for empty_content in ("", None):
        for arguments_as_text in (False, True):
            call_format = ToolCallFormat(arguments_as_text, empty_content)
            message = call_format.convert({"role": "assistant", "tool_calls": [CALL]})
            text = try_render(render, [USER_MESSAGE, message], tools=TOOLS)
            if MARK in text and repr({"x": MARK}) not in text:
                return call_format
    return ToolCallFormat()


def find_reasoning_key(render: RenderFn) -> str | None:
    """Returns the key of a message from which the template takes the last turn's reasoning, if it has one."""
    for key in REASONING_KEYS:
        if MARK in try_render(render, [USER_MESSAGE, {"role": "assistant", "content": "b", key: MARK}]):
            return key
    return None


def shows_text(rendered: str, text: str) -> bool:
    """Whether a template wrote this text. It may take switches such as /no_think out, so one long word will do."""
    longest_words = sorted(text.split(), key=len)[-2:]
    return not longest_words or any(word in rendered for word in longest_words)


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}
