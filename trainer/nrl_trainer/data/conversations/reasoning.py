"""Handles an assistant's reasoning, which data holds under a key of the message or between tags in its content."""

import re
from typing import Any

REASONING = "reasoning_content"  # The key that a message has once it is parsed.
REASONING_KEYS = (REASONING, "reasoning", "thinking", "thought")
OPEN_TAG = "<think>"
CLOSE_TAG = "</think>"
_ENDS_WITH_OPEN_TAG = re.compile(rf"{OPEN_TAG}(\s*)\Z")


def move_under_key(message: dict[str, Any]) -> dict[str, Any]:
    """Returns the message with all of its reasoning under `REASONING`, and only the answer as its content."""
    before, tag, answer = message["content"].rpartition(CLOSE_TAG)
    if not tag:
        return message
    between_tags = before.lstrip().removeprefix(OPEN_TAG)
    texts = dict.fromkeys(text.strip() for text in (message.get(REASONING, ""), between_tags) if text.strip())
    answer_message = with_only_content(message, answer.lstrip("\n"))
    return answer_message | {REASONING: "\n\n".join(texts)} if texts else answer_message


def split_tagged(message: dict[str, Any], prompt: str) -> tuple[str, str]:
    """Returns the message's reasoning between tags, and its answer. New tags are spaced as `prompt` opens one."""
    if REASONING not in message:
        before, tag, answer = message["content"].rpartition(CLOSE_TAG)
        return before + tag, answer
    message = move_under_key(message)
    open_tag = _ENDS_WITH_OPEN_TAG.search(prompt)
    space = open_tag[1] if open_tag else "\n"
    return f"{OPEN_TAG}{space}{message[REASONING].strip()}{space}{CLOSE_TAG}{space * 2}", message["content"]


def with_only_content(message: dict[str, Any], content: str) -> dict[str, Any]:
    """Returns the message with this content, and without reasoning under a key."""
    return {key: value for key, value in message.items() if key != REASONING} | {"content": content}


def trailing_open_tag(prompt: str) -> str:
    """Returns the opening tag with which a prompt ends, and the space after it. It is empty if there is none."""
    open_tag = _ENDS_WITH_OPEN_TAG.search(prompt)
    return open_tag[0] if open_tag else ""


def as_completion(message: dict[str, Any], prompt: str) -> str:
    """Returns the reasoning and the answer as one text that goes on from `prompt`."""
    thought, answer = split_tagged(message, prompt)
    return without_repeated_tag(prompt, thought) + answer


def without_repeated_tag(prompt: str, thought: str) -> str:
    """Returns the tagged reasoning without its opening tag, if the prompt has written that already."""
    if trailing_open_tag(prompt) and thought.lstrip().startswith(OPEN_TAG):
        return thought.lstrip().removeprefix(OPEN_TAG).lstrip()
    return thought
