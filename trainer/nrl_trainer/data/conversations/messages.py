"""Brings the ways in which people save conversations into the one that chat templates take."""

import json
import re
from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_trainer.data.conversations import content_parts
from nrl_trainer.data.conversations.reasoning import CLOSE_TAG, OPEN_TAG, REASONING, REASONING_KEYS
from nrl_trainer.data.conversations.tools import parse_calls
from nrl_trainer.data.values import as_model_text, decode_nested, parse_json, without_columnar_artifacts
from nrl_trainer.experience import Messages

# A speaker is a role as the data spells it.
_CALL_SPEAKERS = ("function_call", "tool_call")  # Their content is a tool call.
_ROLE_BY_SPEAKER = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", *_CALL_SPEAKERS), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_MESSAGE_KEYS = ("role", "content", "from", "value")
_LOOKS_LIKE_MESSAGES = re.compile(rf"""\s*\[\s*{{\s*["']({"|".join(_MESSAGE_KEYS)}|human)["']\s*:""", re.IGNORECASE)
_TRANSCRIPT_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
_THOUGHT_BEFORE_CALL = re.compile(rf"\s*{OPEN_TAG}.*?{CLOSE_TAG}\s*", re.DOTALL)


def parse_content(value: Any, column: str) -> str | Messages:
    """Returns a cell's text, or its messages."""
    if isinstance(value, str):
        if not _LOOKS_LIKE_MESSAGES.match(value):
            return value
        value = parse_json(value, column)
    items = _items_of_object(value) if isinstance(value, dict) else value
    if not isinstance(items, list) or not items or not all(isinstance(item, dict) for item in items):
        raise content_error(value, column)
    messages: Messages = []
    for number, item in enumerate(items, 1):
        for raw_message in _raw_messages_in(item):
            speaker, message = _parse_message(raw_message, f"message {number} of {column}")
            if messages and _are_one_turn(messages[-1], message, speaker):
                message = _merge(messages.pop(), message)
            messages.append(message)
    return messages


def parse_history(value: Any, column: str) -> Messages | None:
    """Returns the earlier turns in a cell of messages, or of pairs of texts. Returns None if it holds anything else."""
    turns = decode_nested(value)
    if not isinstance(turns, list):
        return None
    if all(map(_is_pair_of_texts, turns)):
        roles = ("user", "assistant")
        return [{"role": role, "content": text} for pair in turns for role, text in zip(roles, pair, strict=True)]
    if not all(isinstance(turn, dict) and turn.keys() & {"role", "from", "human"} for turn in turns):
        return None
    messages = parse_content(turns, column)
    assert isinstance(messages, list), "it was given a list"
    return messages


def parse_transcript(text: str) -> Messages | None:
    """Returns the turns of a text in hh-rlhf's form, or None for any other text."""
    before, *parts = _TRANSCRIPT_SPEAKER.split(text)
    if before or parts[:1] != ["Human"]:
        return None
    turns = zip(parts[::2], parts[1::2], strict=True)
    return [{"role": _ROLE_BY_SPEAKER[speaker.lower()], "content": content} for speaker, content in turns]


def content_error(value: Any, column: str) -> UserError:
    """Returns the error for a cell that is neither text nor messages."""
    description = "missing" if value is None else repr(value)
    return UserError(one_line(f"{column} must be text or a list of messages, but is {description}", 300))


def _is_pair_of_texts(turn: Any) -> bool:
    return isinstance(turn, list) and len(turn) == 2 and all(isinstance(text, str) for text in turn)


def _items_of_object(value: dict[str, Any]) -> list[dict[str, Any]]:
    """An object is one message, or several that a `Sequence` of the datasets library saved as an object of lists."""
    speakers = value.get("role", value.get("from"))
    if not isinstance(speakers, list):
        return [value]
    lists = {key: items for key, items in value.items() if isinstance(items, list) and len(items) == len(speakers)}
    return [{key: items[index] for key, items in lists.items()} for index in range(len(speakers))]


def _raw_messages_in(item: dict[str, Any]) -> Messages:
    """An item of a conversation is one message, or in ms-swift's form of ShareGPT a prompt with its completion."""
    raw_message = {
        key.lower() if key.lower() in _MESSAGE_KEYS else key: value
        for key, value in item.items()
        if value is not None  # Parquet fills in absent keys with nulls.
    }
    if "human" in raw_message and not raw_message.keys() & {"role", "from"}:
        return [{"role": role, "content": raw_message[role]} for role in ("human", "assistant") if role in raw_message]
    return content_parts.split_off_tool_results(raw_message)


def _parse_message(raw_message: dict[str, Any], where: str) -> tuple[str, dict[str, Any]]:
    """Returns the speaker, and the message in OpenAI's form. Keys that mean nothing here stay for the template."""
    fields = {key: value for key, value in raw_message.items() if value is not None}
    speaker = fields.pop("role" if "role" in fields else "from", None)
    if isinstance(speaker, str):
        speaker = speaker.strip().lower()
    if not isinstance(speaker, str) or speaker not in _ROLE_BY_SPEAKER:
        raise UserError(one_line(f"{where} has the role {speaker!r}; use system, user, assistant or tool", 300))
    role = _ROLE_BY_SPEAKER[speaker]
    content = as_model_text(fields.pop("content" if "content" in fields else "value", None))
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if speaker in _CALL_SPEAKERS:
        content, calls = _split_thought_from_calls(content)
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(without_columnar_artifacts(content), ensure_ascii=False, default=str)

    message: dict[str, Any] = {"role": role, "content": content}
    if isinstance(content, list):
        message |= content_parts.join_parts(content, where)
    if calls:
        message["tool_calls"] = [*message.get("tool_calls", ()), *parse_calls(calls, where)]
    if role == "assistant" and (thought := _pop_reasoning(fields)):
        message.setdefault(REASONING, thought)
    if content is None and (calls or REASONING in message):
        message["content"] = ""
    if not isinstance(message["content"], str):
        raise UserError(one_line(f"{where} must have text as its content, but has {content!r}", 300))
    return speaker, message | fields


def _pop_reasoning(fields: dict[str, Any]) -> str:
    """Removes all keys of reasoning, and returns the first text that is not blank."""
    texts = [fields.pop(key) for key in REASONING_KEYS if isinstance(fields.get(key), str)]
    return next((text for text in texts if text.strip()), "")


def _split_thought_from_calls(content: Any) -> tuple[str, Any]:
    """LLaMA-Factory lets a thought stand before the JSON of a call."""
    thought = _THOUGHT_BEFORE_CALL.match(content) if isinstance(content, str) else None
    return (thought[0], content[thought.end() :]) if thought else ("", content)


def _are_one_turn(earlier: dict[str, Any], later: dict[str, Any], later_speaker: str) -> bool:
    """ms-swift saves each call of a turn as a message, and may save the thought as one too."""
    if not earlier["role"] == later["role"] == "assistant":
        return False
    is_only_a_thought = earlier["content"].rstrip().endswith(CLOSE_TAG) and not earlier.get("tool_calls")
    return later_speaker in _CALL_SPEAKERS or is_only_a_thought


def _merge(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    merged = earlier | later | {"content": earlier["content"] + later["content"]}
    calls = [*earlier.get("tool_calls", ()), *later.get("tool_calls", ())]
    return merged | {"tool_calls": calls} if calls else merged
