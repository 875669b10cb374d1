"""A message's content as a list of typed parts, in the forms of OpenAI, Anthropic and LLaMA-Factory."""

from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_trainer.data.conversations.reasoning import REASONING
from nrl_trainer.data.conversations.tools import calls_of, tools_of

IMAGE = "<image>"  # Marks an image's place in a message's text.
SHOWN = "shown_images"  # In a message with such marks: for each, its content part, or None.
OFFERED_TOOLS = "offered_tools"  # In a message with a part that lists tools.
_TEXT_TYPES = ("text", "input_text", "output_text", None)
_IMAGE_TYPES = ("image", "image_url", "input_image")


def joined(parts: list[Any], place: str) -> dict[str, Any]:
    """The keys of a message that its parts make: always `content`, and others if a part is no text."""
    texts = []
    thoughts = []
    calls = []
    tools = []
    shown: list[Any] = []
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in _IMAGE_TYPES:
            texts.append(IMAGE)
            shown.append(part)
        elif kind in ("reasoning", "thinking"):
            thoughts.append(_text(part, place, kind))
        elif kind in ("tool_call", "tool_use"):
            calls += calls_of(part.get("value") or part, place)
        elif kind == "tools":
            tools += tools_of(part.get("value"), place) or []
        elif kind in _TEXT_TYPES:
            texts.append(_text(part, place))
            shown += [None] * texts[-1].count(IMAGE)
        else:
            raise UserError(one_line(f"{place} has a part that is not text: {part!r}", 300))
    optional = {REASONING: "".join(thoughts), "tool_calls": calls, OFFERED_TOOLS: tools, SHOWN: any(shown) and shown}
    return {"content": "".join(texts)} | {key: value for key, value in optional.items() if value}


def with_results_apart(message: dict[str, Any]) -> list[dict[str, Any]]:
    """Anthropic's form has the results of tools as parts of the user's message. Each becomes a message of its own."""
    parts = message.get("content")
    if not isinstance(parts, list) or not any(map(_is_result, parts)):
        return [message]
    results = [
        {"role": "tool", "content": part.get("content") or "", "tool_call_id": part.get("tool_use_id")}
        for part in filter(_is_result, parts)
    ]
    others = [part for part in parts if not _is_result(part)]
    return [*results, message | {"content": others}] if others else results


def as_parts(message: dict[str, Any]) -> dict[str, Any]:
    """The one form that the templates of all vision-language models take."""
    if message["content"] is None:
        return message
    first, *others = message["content"].split(IMAGE) if SHOWN in message else [message["content"]]
    parts = [{"type": "text", "text": first}] if first or not others else []
    for text in others:
        parts += [{"type": "image"}, *[{"type": "text", "text": text}] * bool(text)]
    return message | {"content": parts}


def _is_result(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "tool_result"


def _text(part: Any, place: str, *other_keys: str) -> str:
    texts = [part.get(key) for key in ("text", "value", *other_keys)] if isinstance(part, dict) else [part]
    text = next((text for text in texts if isinstance(text, str)), None)
    if text is None:
        raise UserError(one_line(f"{place} has a part without text under the key text or value: {part!r}", 300))
    return text
