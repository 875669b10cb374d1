"""Finds the tool calls in a completion: Hermes' and Qwen's `<tool_call>`, and Llama's bare JSON."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

OPENING_TAG = "<tool_call>"
CLOSING_TAG = "</tool_call>"
CALL_FORMAT = '{"name": <the name of the tool>, "arguments": <an object>}'
# A stop string may have taken the closing tag.
_TAGGED_CALL = re.compile(f"{OPENING_TAG}(.*?)(?:{CLOSING_TAG}|\\Z)", re.DOTALL)
_BARE_CALL = re.compile(r'\s*\{(?=.*"name"\s*:)(?=.*"(?:parameters|arguments)"\s*:)', re.DOTALL)


@dataclass(frozen=True)
class ToolCall:
    """A call that the model wrote."""

    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None  # Why it cannot be parsed, if it cannot.
    id: str = ""

    def as_dict(self) -> dict[str, Any]:
        """Returns the call as chat templates take it."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


def parse(text: str) -> tuple[str, list[ToolCall]]:
    """Returns the text without its valid calls, and all calls. One within the model's thinking does not count."""
    thinking, closing_mark, answer = text.rpartition("</think>")
    if answer.lstrip().startswith("<think>"):
        return text, []
    calls: list[ToolCall] = []

    def extract_call(match: re.Match[str]) -> str:
        call = _parse_call(match[1])
        calls.append(call)
        return match[0] if call.error else ""

    remaining_text = _TAGGED_CALL.sub(extract_call, answer)
    if not calls and _BARE_CALL.match(answer):
        calls.append(_parse_call(answer))
        remaining_text = answer if calls[0].error else ""
    if not calls:
        return text, []
    return (thinking + closing_mark + remaining_text).strip(), calls


def _parse_call(text: str) -> ToolCall:
    try:
        call = json.loads(text, strict=False)
        arguments = call.get("arguments", call.get("parameters", {})) if isinstance(call, dict) else None
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        json.dumps([call, arguments], ensure_ascii=False).encode()  # Half of a surrogate pair cannot be tokenized.
    except (ValueError, RecursionError) as error:
        return ToolCall(error=f"the call is not valid JSON ({error}); write {CALL_FORMAT}")
    if not isinstance(arguments, dict) or not isinstance(call.get("name"), str):
        return ToolCall(error=f"the call must be {CALL_FORMAT}")
    return ToolCall(call["name"], arguments)
