"""Brings the ways in which people save conversations into the one that chat templates take."""

import json
import re
from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_trainer.data.conversations import content_parts
from nrl_trainer.data.conversations.reasoning import CLOSE_TAG, REASONING, REASONING_KEYS
from nrl_trainer.data.conversations.tools import calls_of
from nrl_trainer.data.values import for_the_model, nested, parsed, without_columnar_artifacts
from nrl_trainer.experience import Messages

_CALLERS = ("function_call", "tool_call")  # Roles whose content is a call.
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", *_CALLERS), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_KEYS = ("role", "content", "from", "value")
_LIKE_MESSAGES = re.compile(rf"""\s*\[\s*{{\s*["']({"|".join(_KEYS)}|human)["']\s*:""", re.IGNORECASE)
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
_THOUGHT_BEFORE_CALL = re.compile(rf"\s*<think>.*?{CLOSE_TAG}\s*", re.DOTALL)


def content_of(value: Any, column: str) -> str | Messages:
    """A cell's text, or its messages."""
    if isinstance(value, str):
        if not _LIKE_MESSAGES.match(value):
            return value
        value = parsed(value, column)
    listed = _transposed(value) if isinstance(value, dict) else value
    if not isinstance(listed, list) or not listed or not all(isinstance(item, dict) for item in listed):
        raise not_content(value, column)
    messages: Messages = []
    for number, item in enumerate(listed, 1):
        for written in _messages_in(item):
            speaker, message = _message(written, f"message {number} of {column}")
            if messages and _is_one_turn(messages[-1], message, speaker):
                message = _merged(messages.pop(), message)
            messages.append(message)
    return messages


def history_of(value: Any, column: str) -> Messages | None:
    """Earlier turns, as messages or as pairs of a prompt and its reply. None if the cell holds something else."""
    turns = nested(value)
    if not isinstance(turns, list):
        return None
    if all(_is_pair(turn) for turn in turns):
        roles = ("user", "assistant")
        return [{"role": role, "content": text} for pair in turns for role, text in zip(roles, pair, strict=True)]
    if not all(isinstance(turn, dict) and turn.keys() & {"role", "from", "human"} for turn in turns):
        return None
    messages = content_of(turns, column)
    assert isinstance(messages, list), "it was given a list"
    return messages


def not_content(value: Any, column: str) -> UserError:
    found = "missing" if value is None else repr(value)
    return UserError(one_line(f"{column} must be text or a list of messages, but is {found}", 300))


def shared_start(one: str, other: str) -> str:
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return one[: next(differing, len(other))]


def transcript(text: str) -> Messages | None:
    """The turns of text in hh-rlhf's form."""
    before, *parts = _SPEAKER.split(text)
    if before or parts[:1] != ["Human"]:
        return None
    return [{"role": _ROLES[who.lower()], "content": said} for who, said in zip(parts[::2], parts[1::2], strict=True)]


def _is_pair(turn: Any) -> bool:
    return isinstance(turn, list) and len(turn) == 2 and all(isinstance(text, str) for text in turn)


def _transposed(value: dict[str, Any]) -> list[dict[str, Any]]:
    """One message, or those that a `Sequence` of the datasets library saves as an object of lists."""
    speakers = value.get("role", value.get("from"))
    if not isinstance(speakers, list):
        return [value]
    lists = {key: items for key, items in value.items() if isinstance(items, list) and len(items) == len(speakers)}
    return [{key: items[at] for key, items in lists.items()} for at in range(len(speakers))]


def _messages_in(item: dict[str, Any]) -> Messages:
    """An item of a conversation is one message, or in ms-swift's form of ShareGPT a prompt with its reply."""
    # Parquet fills in absent keys with nulls.
    written = {key.lower() if key.lower() in _KEYS else key: value for key, value in item.items() if value is not None}
    if "human" in written and not written.keys() & {"role", "from"}:
        return [{"role": role, "content": written[role]} for role in ("human", "assistant") if role in written]
    return content_parts.with_results_apart(written)


def _message(written: dict[str, Any], place: str) -> tuple[str, dict[str, Any]]:
    """The role as it was written, and the message."""
    others = {key: value for key, value in written.items() if value is not None}
    speaker = others.pop("role" if "role" in others else "from", None)
    if not isinstance(speaker, str) or (speaker := speaker.strip().lower()) not in _ROLES:
        raise UserError(one_line(f"{place} has the role {speaker!r}; use system, user, assistant or tool", 300))
    role = _ROLES[speaker]
    content = for_the_model(others.pop("content" if "content" in others else "value", None))
    calls = others.pop("tool_calls", None) or others.pop("function_call", None)
    if speaker in _CALLERS:
        content, calls = _thought_and_calls(content)
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(without_columnar_artifacts(content), ensure_ascii=False, default=str)

    message: dict[str, Any] = {"role": role, "content": content}
    if isinstance(content, list):
        message |= content_parts.joined(content, place)
    if calls:
        message["tool_calls"] = [*message.get("tool_calls", ()), *calls_of(calls, place)]
    if role == "assistant" and (thought := _pop_reasoning(others)):
        message.setdefault(REASONING, thought)
    if content is None and (calls or REASONING in message):
        message["content"] = ""
    if not isinstance(message["content"], str):
        raise UserError(one_line(f"{place} must have text as its content, but has {content!r}", 300))
    return speaker, message | others


def _pop_reasoning(message: dict[str, Any]) -> str:
    texts = [message.pop(key) for key in REASONING_KEYS if isinstance(message.get(key), str)]
    return next((text for text in texts if text.strip()), "")


def _thought_and_calls(content: Any) -> tuple[str, Any]:
    """LLaMA-Factory lets a thought stand before the JSON of a call."""
    thought = _THOUGHT_BEFORE_CALL.match(content) if isinstance(content, str) else None
    return (thought[0], content[thought.end() :]) if thought else ("", content)


def _is_one_turn(earlier: dict[str, Any], later: dict[str, Any], later_speaker: str) -> bool:
    """ms-swift saves each call of a turn as a message, and may save the thought as one too."""
    if not earlier["role"] == later["role"] == "assistant":
        return False
    is_only_a_thought = earlier["content"].rstrip().endswith(CLOSE_TAG) and not earlier.get("tool_calls")
    return later_speaker in _CALLERS or is_only_a_thought


def _merged(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    merged = earlier | later | {"content": earlier["content"] + later["content"]}
    calls = [*earlier.get("tool_calls", ()), *later.get("tool_calls", ())]
    return merged | {"tool_calls": calls} if calls else merged
