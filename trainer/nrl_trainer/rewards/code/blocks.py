"""Finds the Python in a completion, and in a prompt."""

import ast
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

# An opening fence begins its line, or has a language and ends a line of prose.
_OPENING = re.compile(r"(?P<indent>[ \t]*+)(?P<fence>`{3,}+|~{3,}+)(?P<info>[^`]*+)")
_OPENING_AFTER_PROSE = re.compile(r"(?P<indent>)[^`]*+(?:`{1,2}[^`]++)*+(?P<fence>`{3,}+)(?P<info> ?\w++\s*+)")
_ONE_LINE_BLOCK = re.compile(r"```(?:python3?|py) ++([^`]++)```", re.IGNORECASE)
_PYTHON_INFO = re.compile(r"[\s{.]*+(?:python|py)[\d.]*+(?![\w-])", re.IGNORECASE)
_MAX_EXTRA_INDENT = 3  # As in CommonMark. A fence that lies deeper is text, as in a docstring.
_STATEMENT_START = re.compile(r"\b(?:from \S+ import|import|def|class) |^(?:@|\w+ ?=)", re.MULTILINE)
_MAX_BOUNDS_TRIED = 12  # Of the places where a prompt's code may start, and of those where it may end.


class _Block(NamedTuple):
    info: str  # What follows the opening fence.
    code: str


def solution_code(answer: str) -> str:
    """Returns the last block that is marked as Python, or else the last that has no language, or else all the text.

    A block without a language comes second, since models show a program's output in one.
    """
    answer = answer.replace("\r\n", "\n")
    blocks = list(_blocks(answer))
    marked = [block for block in blocks if _PYTHON_INFO.match(block.info)]
    unmarked = [block for block in blocks if not block.info.strip() and block.code.strip()]
    if marked:
        return marked[-1].code
    # A lone fence at the end, or after indented lines, closes a block that the prompt has opened.
    if answer.count("```") == 1 and not any(block.info.strip() for block in blocks):
        before_fence = answer.partition("```")[0]
        if not unmarked or before_fence.lstrip("\n").startswith(("  ", "\t")):
            return before_fence
    if unmarked:
        return unmarked[-1].code
    return "" if blocks else answer


def prompt_code(prompt: str, entry_name: str) -> str:
    """Returns the code that a prompt gives to be completed, without any words that a template has put around it."""
    prompt = prompt.replace("\r\n", "\n")
    if _parses(prompt):
        return prompt
    for text in (*(block.code for block in _blocks(prompt)), prompt):
        if definition := re.search(rf"\b(?:def|class) {re.escape(entry_name)}\b", text):
            starts = [start.start() for start in _STATEMENT_START.finditer(text, 0, definition.end())]
            ends = [line.start() for line in re.finditer(r"^\S", text, re.MULTILINE) if line.start() > definition.end()]
            for start in starts[:_MAX_BOUNDS_TRIED]:
                for end in reversed([*ends, len(text)][:_MAX_BOUNDS_TRIED]):
                    if _parses(text[start:end]):
                        return text[start:end]
    return ""


def _parses(source: str) -> bool:
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings(action="ignore"):
        statements = ast.parse(source).body
        return any(not isinstance(statement, ast.Expr | ast.AnnAssign) for statement in statements)  # Prose may parse.
    return False


def _blocks(text: str) -> Iterator[_Block]:
    """Yields the fenced blocks. The last may lack its closing fence, which a stop string removes."""
    lines = iter(text.split("\n"))
    for line in lines:
        if one_line := _ONE_LINE_BLOCK.search(line):
            yield _Block("python", one_line[1])
        elif opening := _OPENING.fullmatch(line) or _OPENING_AFTER_PROSE.fullmatch(line):
            code_lines = _lines_until_closed(lines, opening["fence"], opening["indent"])
            yield _Block(opening["info"], "\n".join(code_lines))


def _lines_until_closed(lines: Iterator[str], fence: str, indent: str) -> Iterator[str]:
    for line in lines:
        code_line = line.removeprefix(indent)
        stripped = code_line.strip()
        is_shallow = len(code_line) - len(code_line.lstrip(" ")) <= _MAX_EXTRA_INDENT and code_line[:1] != "\t"
        if is_shallow and stripped.startswith(fence) and not stripped.lstrip(fence[0])[:1].isalnum():
            return
        before_fence = code_line.rstrip().removesuffix(fence)
        if fence[0] == "`" and stripped.endswith(fence) and before_fence.strip() and "`" not in before_fence:
            yield before_fence  # The closing fence follows the last line of code.
            return
        yield code_line
