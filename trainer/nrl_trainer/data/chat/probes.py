"""Finds out what a chat template needs of a message, by rendering small conversations with a mark in them."""

import json
from dataclasses import dataclass
from typing import Any, Protocol

from nrl_api.errors import UserError
from nrl_trainer.data.conversations.reasoning import REASONING_KEYS
from nrl_trainer.experience import Messages

MARK = "Xq7nrl0MARK9zW"
QUESTION = {"role": "user", "content": "a"}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
TOOLS = [{"type": "function", "function": {"name": "probe", "description": "x", "parameters": _PARAMETERS}}]
# Mistral's templates take only ids of nine characters.
CALL = {"id": "call00000", "type": "function", "function": {"name": "probe", "arguments": {"x": MARK}}}


class Render(Protocol):
    def __call__(self, messages: Messages, *, generate: bool, tools: list[Any] | None = None) -> str: ...


@dataclass(frozen=True)
class CallForm:
    """How a template takes a message with tool calls."""

    arguments_as_text: bool = False
    empty_content: str | None = ""

    def applied(self, message: dict[str, Any]) -> dict[str, Any]:
        calls = message["tool_calls"]
        if self.arguments_as_text:
            calls = [_with_text_arguments(call) for call in calls]
        return message | {"content": message.get("content") or self.empty_content, "tool_calls": calls}


def rendered(render: Render, messages: Messages, *, generate: bool = False, tools: list[Any] | None = None) -> str:
    """The text of a probe, which is empty if the template refuses it."""
    try:
        return render(messages, generate=generate, tools=tools)
    except UserError:
        return ""


def call_form(render: Render) -> CallForm:
    """The first form in which the arguments come out whole, and not in Python's spelling."""
    for empty_content in ("", None):
        for arguments_as_text in (False, True):
            form = CallForm(arguments_as_text, empty_content)
            text = rendered(render, [QUESTION, form.applied({"role": "assistant", "tool_calls": [CALL]})], tools=TOOLS)
            if MARK in text and repr({"x": MARK}) not in text:
                return form
    return CallForm()


def reasoning_key(render: Render) -> str | None:
    """The key of a message from which the template takes the last turn's reasoning, if it has one."""
    for key in REASONING_KEYS:
        if MARK in rendered(render, [QUESTION, {"role": "assistant", "content": "b", key: MARK}]):
            return key
    return None


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}
