"""GPT-OSS and Gemma 4 think in a channel. Workflows and rewards get that between `<think>` tags, as of other models.

Without its special tokens, a completion of GPT-OSS would read "analysisHm.assistantfinalYes."
"""

import re
from typing import Any

from nrl_trainer.data.conversations.reasoning import REASONING, REASONING_KEYS

_HARMONY_MARKS = ("<|channel|>", "<|constrain|>", "<|message|>", "<|start|>", "<|end|>")
_HARMONY_MESSAGE = re.compile(r"(?:<\|start\|>assistant)?(?P<message>.*?)(?P<end><\|end\|>|\Z)", re.DOTALL)
_HARMONY_LEFTOVER = re.compile(r"<\|channel\|>\w*|" + "|".join(map(re.escape, _HARMONY_MARKS)))
_GEMMA_MARKS = ("<|channel>", "<channel|>")
_GEMMA_OPENING = re.compile(r"<\|channel>(?:thought\n?)?")


class Channels:
    """The channels of one chat template. For most templates there are none, and no method changes anything."""

    def __init__(self, chat_template: str) -> None:
        self.marks = next((marks for marks in (_HARMONY_MARKS, _GEMMA_MARKS) if marks[0] in chat_template), ())

    def as_think_tags(self, text: str) -> str:
        """Returns a completion, which was decoded with `marks`, as thinking in tags, its answer and its calls."""
        if self.marks == _HARMONY_MARKS:
            return _HARMONY_MESSAGE.sub(_harmony_message_as_text, text)
        if self.marks == _GEMMA_MARKS:
            return _GEMMA_OPENING.sub("<think>", text).replace("<channel|>", "</think>")
        return text

    def opens_thinking(self, prompt_end: str) -> bool:
        return self.marks == _GEMMA_MARKS and prompt_end.endswith("<|channel>thought\n")

    def with_reasoning_apart(self, message: dict[str, Any]) -> dict[str, Any]:
        """Returns a message with its thinking under the key from which the template writes the channel."""
        content = message.get("content")
        is_assistant_text = message["role"] == "assistant" and isinstance(content, str)
        if not self.marks or not is_assistant_text or any(message.get(key) for key in REASONING_KEYS):
            return message
        # Neither template has a place for other text before a call.
        thought, _, answer = (content, "", "") if message.get("tool_calls") else str(content).rpartition("</think>")
        if not thought:
            return message
        reasoning = thought.replace("<think>", "").replace("</think>", "\n").strip()
        return message | {"content": answer, REASONING: reasoning}


def _harmony_message_as_text(match: re.Match[str]) -> str:
    header, separator, body = match["message"].partition("<|message|>")
    if "to=" in header and (separator or "<|channel|>" in header):  # What has a recipient is a call, in any channel.
        return match["message"] + match["end"]
    if not separator:
        return _HARMONY_LEFTOVER.sub("", header)
    if "<|channel|>analysis" in header:
        return f"<think>{body}</think>" if match["end"] else f"<think>{body}"
    return body
