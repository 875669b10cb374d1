"""Finds the calls of tools in a reply: Hermes' and Qwen's `<tool_call>`, and Llama's bare JSON."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

OPENING = "<tool_call>"
CLOSING = "</tool_call>"
FORM = '{"name": <the name of the tool>, "arguments": <an object>}'
_TAGGED = re.compile(f"{OPENING}(.*?)(?:{CLOSING}|\\Z)", re.DOTALL)  # A stop string may have taken the closing tag.
_BARE = re.compile(r'\s*\{(?=.*"name"\s*:)(?=.*"(?:parameters|arguments)"\s*:)', re.DOTALL)


@dataclass(frozen=True)
class Call:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None  # Why it cannot be read.
    id: str = ""

    def written(self) -> dict[str, Any]:
        """As chat templates take it."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


def parse(text: str) -> tuple[str, list[Call]]:
    """The text without the calls that can be read, and all calls. One that is only thought about is none."""
    thought, end, said = text.rpartition("</think>")
    if said.lstrip().startswith("<think>"):
        return text, []
    calls: list[Call] = []

    def take(match: re.Match[str]) -> str:
        calls.append(_read(match[1]))
        return match[0] if calls[-1].fault else ""

    rest = _TAGGED.sub(take, said)
    if not calls and _BARE.match(said):
        calls.append(_read(said))
        rest = said if calls[0].fault else ""
    return (thought + end + rest).strip() if calls else text, calls


def _read(text: str) -> Call:
    try:
        call = json.loads(text, strict=False)
        arguments = call.get("arguments", call.get("parameters", {})) if isinstance(call, dict) else None
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        json.dumps([call, arguments], ensure_ascii=False).encode()  # Half of a surrogate pair cannot be tokenized.
    except (ValueError, RecursionError) as error:
        return Call(fault=f"the call is not valid JSON ({error}); write {FORM}")
    if not isinstance(arguments, dict) or not isinstance(call.get("name"), str):
        return Call(fault=f"the call must be {FORM}")
    return Call(call["name"], arguments)
