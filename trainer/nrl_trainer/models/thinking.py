"""Tells a completion's thinking from the answer that follows it."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class ThinkingMarks(NamedTuple):
    """The text that opens a model's thinking, and the text that closes it."""

    opening: str
    closing: str

    @classmethod
    def of_tag(cls, tag: str) -> "ThinkingMarks":
        return cls(f"<{tag}>", f"</{tag}>")


USUAL_MARKS = (
    *map(ThinkingMarks.of_tag, ("think", "thinking", "reasoning", "seed:think")),
    ThinkingMarks("[THINK]", "[/THINK]"),
    ThinkingMarks("◁think▷", "◁/think▷"),
    ThinkingMarks("<|begin_of_thought|>", "<|end_of_thought|>"),
)
_PROMPT_TAIL_TOKENS = 24  # Enough for the longest mark spelled out, and some white space after it.


def is_mark(text: str) -> bool:
    """Whether `text` is one of the usual marks that open or close thinking."""
    return any(text in marks for marks in USUAL_MARKS)


def opened_by_prompt(tokenizer: Any, prompt: Sequence[int], prefix: str) -> bool:
    """Whether the chat template has opened the thinking. The prompt's tokens end with `prefix`, the `replyPrefix`."""
    tail: str = tokenizer.decode(list(prompt[-(_PROMPT_TAIL_TOKENS + len(prefix.encode())) :]))
    before_prefix = tail.rstrip().removesuffix(prefix.strip()).rstrip()
    return before_prefix.endswith(tuple(marks.opening for marks in USUAL_MARKS))


def answer_start(
    text: str, *, starts_in_thinking: bool = False, extra_marks: Sequence[ThinkingMarks] = ()
) -> int | None:
    """The index at which the last thinking has ended: 0 if there is none, and None if it never closes."""
    all_marks = (*USUAL_MARKS, *extra_marks)
    ends = [text.rindex(marks.closing) + len(marks.closing) for marks in all_marks if marks.closing in text]
    start = max(ends, default=0)
    reopened = any(marks.opening in text[start:] for marks in all_marks)
    return None if reopened or (starts_in_thinking and not ends) else start
