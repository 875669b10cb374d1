"""Brings the ways in which people save conversations into the one that chat templates take."""

import ast
import json
import re
import warnings
from decimal import Decimal
from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_trainer.experience import Messages

IMAGE = "<image>"  # Marks an image's place in a message's text.
SHOWN = "shown_images"  # In a message with such marks: for each, its content part, or None.
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
_KEYS = ("role", "content", "from", "value")
_LIKE_MESSAGES = re.compile(rf"""\s*\[\s*{{\s*["']({"|".join(_KEYS)})["']\s*:""", re.IGNORECASE)
_LIKE_TOOLS = re.compile(r"""\s*\[\s*(\]\s*$|\{\s*["'])""")
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


def as_text(value: Any) -> Any:
    """A number as a CSV file would have it. Anything else stays as it is."""
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        return value
    return format(number, "f") if (number := Decimal(str(value))).is_finite() else None


def content_of(value: Any, column: str) -> str | Messages:
    """A cell's text, or its messages."""
    if isinstance(value, str):
        if not _LIKE_MESSAGES.match(value):
            return value
        value = parsed(value, column)
    listed = [value] if isinstance(value, dict) else value
    if not isinstance(listed, list) or not listed or not all(isinstance(each, dict) for each in listed):
        raise not_content(value, column)
    return [_message(each, f"message {number} of {column}") for number, each in enumerate(listed, 1)]


def not_content(value: Any, column: str) -> UserError:
    found = "missing" if value is None else repr(value)
    return UserError(one_line(f"{column} must be text or a list of messages, but is {found}", 300))


def tools_of(value: Any, column: str) -> list[dict[str, Any]] | None:
    """None also where a column of that name holds something other than schemas."""
    if isinstance(value, str) and _LIKE_TOOLS.match(value):
        value = parsed(value, column)
    return value if isinstance(value, list) and value and all(isinstance(each, dict) for each in value) else None


def shared_start(one: str, other: str) -> str:
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return one[: next(differing, len(other))]


def transcript(text: str) -> Messages | None:
    """The turns of text in hh-rlhf's form."""
    before, *parts = _SPEAKER.split(text)
    if before or parts[:1] != ["Human"]:
        return None
    return [{"role": _ROLES[who.lower()], "content": said} for who, said in zip(parts[::2], parts[1::2], strict=True)]


def _message(written: dict[str, Any], place: str) -> dict[str, Any]:
    # Parquet fills in absent keys with nulls.
    message = {key.lower() if key.lower() in _KEYS else key: each for key, each in written.items() if each is not None}
    speaker = message.pop("role" if "role" in message else "from", None)
    if not isinstance(speaker, str) or (speaker := speaker.strip().lower()) not in _ROLES:
        raise UserError(one_line(f"{place} has the role {speaker!r}; use system, user, assistant or tool", 300))
    content = as_text(message.pop("content" if "content" in message else "value", None))
    if speaker == "function_call":
        content, message["tool_calls"] = "", content
    if calls := message.pop("tool_calls", None):
        calls = parsed(calls, place) if isinstance(calls, str) else calls
        message["tool_calls"] = [_call(each, place) for each in (calls if isinstance(calls, list) else [calls])]
        content = content or ""
    if isinstance(content, list):
        texts = [IMAGE if _is_image(each) else _part(each, place) for each in content]
        if any(map(_is_image, content)):
            parts = zip(content, texts, strict=True)
            message[SHOWN] = [
                each if _is_image(each) else None for each, text in parts for _ in range(text.count(IMAGE))
            ]
        content = "".join(texts)
    if not isinstance(content, str):
        raise UserError(one_line(f"{place} must have text as its content, but has {content!r}", 300))
    return {"role": _ROLES[speaker], "content": content, **message}


def as_parts(message: dict[str, Any]) -> dict[str, Any]:
    """The one form that the templates of all vision-language models take."""
    first, *others = message["content"].split(IMAGE) if SHOWN in message else [message["content"]]
    parts = [{"type": "text", "text": first}] if first or not others else []
    for text in others:
        parts += [{"type": "image"}, *[{"type": "text", "text": text}] * bool(text)]
    return message | {"content": parts}


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("image", "image_url", "input_image")


def _part(part: Any, place: str) -> str:
    text = part.get("text") if isinstance(part, dict) and part.get("type") in ("text", None) else part
    if not isinstance(text, str):
        raise UserError(one_line(f"{place} has a part that is not text: {part!r}", 300))
    return text


def _call(call: Any, place: str) -> dict[str, Any]:
    """OpenAI's form has the arguments as JSON text, which a template would quote once more."""
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(one_line(f"{place} has a tool call without a name: {call!r}", 300))
    arguments = function.get("arguments") or {}
    arguments = parsed(arguments, f"a tool call in {place}") if isinstance(arguments, str) else arguments
    named = {"id": call["id"]} if call.get("id") is not None else {}
    return {**named, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def parsed(text: str, place: str) -> Any:
    """JSON, or Python's own spelling, which is what pandas writes into a CSV cell."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        try:
            with warnings.catch_warnings(action="ignore"):
                value = ast.literal_eval(text.strip())
            if isinstance(value, list | dict):
                return value
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            pass
        raise UserError(one_line(f"{place} is not valid JSON: {error}", 300)) from None
