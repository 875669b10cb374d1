"""An assistant's reasoning, which data holds under a key of the message or between tags in its content."""

import re
from typing import Any

REASONING = "reasoning_content"  # The key that a message has once it is read.
REASONING_KEYS = (REASONING, "reasoning", "thinking", "thought")
OPEN_TAG = "<think>"
CLOSE_TAG = "</think>"
_OPENED = re.compile(rf"{OPEN_TAG}(\s*)\Z")


def under_key(message: dict[str, Any]) -> dict[str, Any]:
    """The message with all of its reasoning under `REASONING`, and only the answer as its content."""
    before, tag, answer = message["content"].rpartition(CLOSE_TAG)
    if not tag:
        return message
    inner = before.lstrip().removeprefix(OPEN_TAG)
    texts = dict.fromkeys(text.strip() for text in (message.get(REASONING, ""), inner) if text.strip())
    moved = with_content(message, answer.lstrip("\n"))
    return moved | {REASONING: "\n\n".join(texts)} if texts else moved


def tagged(message: dict[str, Any], prompt: str) -> tuple[str, str]:
    """The message's reasoning between tags, and its answer. Tags that it lacked are spaced as `prompt` opens one."""
    if REASONING not in message:
        before, tag, answer = message["content"].rpartition(CLOSE_TAG)
        return before + tag, answer
    keyed = under_key(message)
    opened = _OPENED.search(prompt)
    space = opened[1] if opened else "\n"
    return f"{OPEN_TAG}{space}{keyed[REASONING].strip()}{space}{CLOSE_TAG}{space * 2}", keyed["content"]


def with_content(message: dict[str, Any], content: str) -> dict[str, Any]:
    """The message with this content, and without reasoning under a key."""
    return {key: value for key, value in message.items() if key != REASONING} | {"content": content}


def opening(prompt: str) -> str:
    """The opening tag with which a prompt ends, and the space after it. It is empty if there is none."""
    opened = _OPENED.search(prompt)
    return opened[0] if opened else ""


def completion(message: dict[str, Any], prompt: str) -> str:
    """The reasoning and the answer as one text that goes on from `prompt`."""
    thought, answer = tagged(message, prompt)
    return after(prompt, thought) + answer


def after(prompt: str, thought: str) -> str:
    """The tagged reasoning without its opening tag, if the prompt has written that already."""
    if opening(prompt) and thought.lstrip().startswith(OPEN_TAG):
        return thought.lstrip().removeprefix(OPEN_TAG).lstrip()
    return thought
