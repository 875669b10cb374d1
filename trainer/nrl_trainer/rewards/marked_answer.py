r"""Finds the answer that a text marks explicitly, with `<answer>`, `\boxed{}` or GSM8K's `####`."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)  # An escaped brace matches as a whole, and so does not count.
# What may stand between the boxes of one answer in several parts, as in `$x = \boxed{1}$ or $x = \boxed{2}$`.
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;{}]|\\[()\[\] ,]|\\q?quad|\\text|and|or|[a-zA-Z](?:_\w)?\s*=)*+")
# Markdown's headings begin with #### too, so the mark needs a lone number after it, or to be in the last line.
_HASHES_AND_NUMBER = re.compile(r"(?<!#)####[ \t]*+(\$?-?[\d,]*+\.?\d*+)(?<=\d)[ \t\r]*+$", re.MULTILINE)
_HASHES_AT_THE_END = re.compile(r"(?<!#)####\s*+([^#\n]++)\s*+\Z")


class UnclosedBoxError(Exception):
    """The last box opens and never closes."""


class MarkedAnswer(NamedTuple):
    """The text that a completion marks as its answer."""

    text: str
    boxed: bool  # Then it is LaTeX. What the other marks hold may also be a sentence.


def marked_answer(text: str, tags: Sequence[str] = ()) -> MarkedAnswer | None:
    """Returns what the last mark holds. `tags` are further names for `<answer>`, outside of which nothing counts."""
    tagged = within_tags(text, tags)
    searched = text if tagged is None else tagged
    boxes = _boxes(searched)
    numbers = list(_HASHES_AND_NUMBER.finditer(searched))
    number_follows_box = boxes and numbers and numbers[-1].start() > boxes[-1].end
    if boxes and not number_follows_box:
        return MarkedAnswer(_last_answer(boxes, searched), boxed=True)
    if not boxes and (last_line := _HASHES_AT_THE_END.search(searched)):
        return MarkedAnswer(last_line[1].strip(), boxed=False)
    if numbers:
        return MarkedAnswer(numbers[-1][1].strip(), boxed=False)
    return None if tagged is None else MarkedAnswer(tagged.strip(), boxed=False)


def within_tags(text: str, tags: Sequence[str] = ()) -> str | None:
    """Returns what the last `<answer>` holds, or None if there is none. A stop string may have removed its end tag."""
    start, tag = max((text.rfind(f"<{tag}>"), tag) for tag in ("answer", *tags))
    if start < 0:
        return None
    return text[start + len(f"<{tag}>") :].partition(f"</{tag}>")[0]


class _Box(NamedTuple):
    start: int
    end: int
    content: str


def _boxes(text: str) -> list[_Box]:
    """Returns the outermost boxes that hold something. An empty one only repeats the prompt's instruction."""
    closing_of = _closing_braces(text)
    openings = list(_BOX.finditer(text))
    if openings and openings[-1].end() - 1 not in closing_of:
        raise UnclosedBoxError
    boxes: list[_Box] = []
    for opening in openings:
        closing = closing_of.get(opening.end() - 1)
        if closing is None or (boxes and opening.start() < boxes[-1].end):
            continue
        if content := text[opening.end() : closing].strip():
            boxes.append(_Box(opening.start(), closing + 1, content))
    return boxes


def _closing_braces(text: str) -> dict[int, int]:
    """Maps the index of each opening brace to that of the brace which closes it."""
    closing_of = {}
    still_open = []
    for brace in _BRACE.finditer(text):
        if brace[0] == "{":
            still_open.append(brace.start())
        elif brace[0] == "}" and still_open:
            closing_of[still_open.pop()] = brace.start()
    return closing_of


def _last_answer(boxes: list[_Box], text: str) -> str:
    """Returns the last box together with those that it is listed with, so that several guesses equal none of them."""
    first = len(boxes) - 1
    while first and _BETWEEN_BOXES.fullmatch(text, boxes[first - 1].end, boxes[first].start):
        first -= 1
    return ", ".join(dict.fromkeys(box.content for box in boxes[first:]))
