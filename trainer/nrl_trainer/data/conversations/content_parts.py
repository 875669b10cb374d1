"""Reads a message's content that is a list of typed parts, in the forms of OpenAI, Anthropic and LLaMA-Factory."""

from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_trainer.data.conversations.reasoning import REASONING
from nrl_trainer.data.conversations.tools import parse_calls, parse_tools

IMAGE_MARK = "<image>"  # It stands for an image in a message's text.
IMAGES_KEY = "shown_images"  # A message with such marks has this key: for each mark its content part, or None.
TOOLS_KEY = "offered_tools"  # A message with a part that lists tools has this key.
_TEXT_TYPES = ("text", "input_text", "output_text", None)
_IMAGE_TYPES = ("image", "image_url", "input_image")


def join_parts(parts: list[Any], where: str) -> dict[str, Any]:
    """Returns the keys of a message that its parts make: always `content`, and others if a part is no text."""
    texts = []
    thoughts = []
    calls = []
    tools = []
    images: list[Any] = []
    for part in parts:
        part_type = part.get("type") if isinstance(part, dict) else None
        if part_type in _IMAGE_TYPES:
            texts.append(IMAGE_MARK)
            images.append(part)
        elif part_type in ("reasoning", "thinking"):
            thoughts.append(_text_of(part, where, part_type))
        elif part_type in ("tool_call", "tool_use"):
            calls += parse_calls(part.get("value") or part, where)
        elif part_type == "tools":
            tools += parse_tools(part.get("value"), where) or []
        elif part_type in _TEXT_TYPES:
            texts.append(_text_of(part, where))
            images += [None] * texts[-1].count(IMAGE_MARK)
        else:
            raise UserError(one_line(f"{where} has a part that is not text: {part!r}", 300))
    optional = {
        REASONING: "".join(thoughts),
        "tool_calls": calls,
        TOOLS_KEY: tools,
        IMAGES_KEY: images if any(images) else None,
    }
    return {"content": "".join(texts)} | {key: value for key, value in optional.items() if value}


def split_off_tool_results(message: dict[str, Any]) -> list[dict[str, Any]]:
    """Makes a message of each tool's result, which Anthropic's form has as a part of the user's message."""
    parts = message.get("content")
    if not isinstance(parts, list) or not any(map(_is_tool_result, parts)):
        return [message]
    results = [
        {"role": "tool", "content": part.get("content") or "", "tool_call_id": part.get("tool_use_id")}
        for part in filter(_is_tool_result, parts)
    ]
    other_parts = [part for part in parts if not _is_tool_result(part)]
    return [*results, message | {"content": other_parts}] if other_parts else results


def with_content_as_parts(message: dict[str, Any]) -> dict[str, Any]:
    """Returns the message in the one form that the templates of all vision-language models take."""
    content = message["content"]
    if content is None:
        return message
    first_text, *texts_after_images = content.split(IMAGE_MARK) if IMAGES_KEY in message else [content]
    parts = [{"type": "text", "text": first_text}] if first_text or not texts_after_images else []
    for text in texts_after_images:
        parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return message | {"content": parts}


def _is_tool_result(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "tool_result"


def _text_of(part: Any, where: str, *other_keys: str) -> str:
    candidates = [part.get(key) for key in ("text", "value", *other_keys)] if isinstance(part, dict) else [part]
    for candidate in candidates:
        if isinstance(candidate, str):
            return candidate
    raise UserError(one_line(f"{where} has a part without text under the key text or value: {part!r}", 300))
