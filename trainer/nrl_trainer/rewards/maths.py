"""The reward `math`: whether math-verify finds a final answer equal to the row's."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

from math_verify import parse, verify
from math_verify.errors import TimeoutException

from nrl_trainer.rewards.marked_answer import MarkedAnswer, UnclosedBoxError, marked_answer
from nrl_trainer.rewards.time_limit import time_limit

Parsed = list[Any]  # Readings of one answer, as sympy's expressions or as text.

_DIGITS = 6  # The decimals that must agree. Below 1, zeros after the point do not count among them.
_WORKING_DIGITS = 15
_PLAIN_SIGNS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺\N{MINUS SIGN}", "0123456789-+-")
_FULL_WIDTH = re.compile("[\uff01-\uff5e]+")  # The forms of ASCII that Chinese and Japanese keyboards give.
_SUPERSCRIPT = re.compile("[⁻⁺]?[⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_MANTISSA = r"(?<![\w.^/])(?P<mantissa>(?:\d{1,3}(?:,\d{3})+|\d++)(?:\.\d*+)?|\.\d++)"
_EXPONENT = r"(?P<exponent>[-+]?\d{1,3})"
_SPACE = r"(?:[ ~]|\\[,;! ])*+"
_TIMES = r"(?:\\times|\\cdot|[x*\N{MULTIPLICATION SIGN}\N{MIDDLE DOT}\N{DOT OPERATOR}])"
_E_NOTATION = re.compile(rf"{_MANTISSA}[eE]{_EXPONENT}(?!\w|\.\d)")
_POWER_OF_TEN = re.compile(
    rf"{_MANTISSA}{_SPACE}{_TIMES}{_SPACE}10(?:\^|\*\*)(?P<bracket>[{{(] *)?{_EXPONENT}(?(bracket) *[}})]|(?!\d|\.\d))"
)
_MAY_BE_EULERS = re.compile(r"(?<![\w.])\d+e[-+]\d\b")  # `2e-1` is 0.2, or twice Euler's number less 1.
_THOUSANDS_SPACE = r"(?:\s|\\[, ])"
_SPACED_THOUSANDS = re.compile(rf"-?[1-9]\d{{0,2}}(?:{_THOUSANDS_SPACE}\d{{3}})+(?:[.,]\d+)?")
# `1,5` is 1.5, or a list of two numbers. `1,500` is neither.
_MAY_HAVE_DECIMAL_COMMA = re.compile(r"(?!-?[1-9]\d{0,2},\d{3}$)-?(?:\d+|[1-9]\d{0,2}(?:\.\d{3})+),\d+")
_LATEX_WORD = re.compile(r"\\(?:text\w*|mathrm|mbox|begin|end|operatorname)\s*\{[^{}]*\}|\\[a-zA-Z]+|\\\$")
_PROSE = re.compile(r"[a-zA-Z]{3}|\b(?:is|so|it|of)\b|\$|\\[(\[]|\n")
_STATES_THE_ANSWER = re.compile(r"\banswer\b[^.,\n]{0,40}?(?:\bis\b|\bbe\b|[:=])", re.IGNORECASE)
_STATEMENTS_TRIED = 3
_ROW_ANSWER_SECONDS = 5


def is_right(text: str, answer: object, seconds: int, tags: Sequence[str] = ()) -> bool:
    """Whether `text`, which follows the thinking, gives the answer. Of a list of answers, one is enough."""
    accepted_answers = answer if isinstance(answer, list) else [answer]
    try:
        expected = [_parse_row_answer(str(accepted).strip()) for accepted in accepted_answers]
        return _matches_any(text, expected, seconds, tags)
    except TimeoutException as error:  # A BaseException, which would end the run where it should count as an error.
        raise TimeoutError("math-verify ran out of time") from error


def _matches_any(text: str, expected: list[Parsed], seconds: int, tags: Sequence[str]) -> bool:
    try:
        actual = _parse_completion(text, seconds, tags)
        return any(_equal(accepted, actual, seconds) for accepted in expected)
    except (UnclosedBoxError, ValueError, TypeError, ArithmeticError, AttributeError):
        return False  # The text has no answer that sympy can make anything of.


@lru_cache(maxsize=4096)
def _parse_row_answer(answer: str) -> Parsed:
    """Parses a row's answer, which is a solution with a marked result, or the bare result."""
    try:
        parsed = _parse_marked(marked_answer(answer) or MarkedAnswer(answer, boxed=False), _ROW_ANSWER_SECONDS)
    except UnclosedBoxError:
        parsed = []
    if not parsed:
        raise ValueError(f"the row's answer holds no mathematics: {answer[-80:]!r}")
    return parsed


def _parse_completion(text: str, seconds: int, tags: Sequence[str]) -> Parsed:
    if marked := marked_answer(text, tags):
        return _parse_marked(marked, seconds)
    if "\\" in text and not _is_prose(text):
        return _parse_latex(text, seconds)
    return _parse_prose(text, seconds)


def _parse_marked(marked: MarkedAnswer, seconds: int) -> Parsed:
    if marked.boxed or not _is_prose(marked.text):
        return _parse_latex(marked.text, seconds)
    return _parse_prose(marked.text, seconds) or _parse_latex(marked.text, seconds)


def _is_prose(text: str) -> bool:
    """Whether it has words, or formulas within delimiters, and so is not itself one formula."""
    return bool(_PROSE.search(_LATEX_WORD.sub(" ", text.strip())))


def _parse_latex(formula: str, seconds: int) -> Parsed:
    formula = formula.strip().strip("*").removesuffix(".")
    if _SPACED_THOUSANDS.fullmatch(formula):
        formula = re.sub(_THOUSANDS_SPACE, "", formula)
    spellings = [_with_plain_numbers(formula)]
    if _MAY_HAVE_DECIMAL_COMMA.fullmatch(formula):
        spellings.append(formula.replace(".", "").replace(",", "."))
    if _MAY_BE_EULERS.search(formula):
        spellings.append(formula.replace("e-", "e -").replace("e+", "e +"))
    return [reading for spelling in spellings for reading in _parse(f"\\boxed{{{spelling}}}", seconds)]


def _parse_prose(text: str, seconds: int) -> Parsed:
    """Parses the last stated answer, or else the last formula.

    math-verify alone would take "to answer this, add 3" for 3.
    """
    text = _with_plain_numbers(text)
    statements = list(_STATES_THE_ANSWER.finditer(text))[-_STATEMENTS_TRIED:]
    for statement in reversed(statements):
        if parsed := _parse(f"The answer is {_without_anchors(text[statement.end() :])}", seconds):
            return parsed
    return _parse(_without_anchors(text), seconds)


def _without_anchors(text: str) -> str:
    """Replaces the word after which math-verify looks for an answer."""
    return re.sub("answer", "result", text, flags=re.IGNORECASE)


def _parse(text: str, seconds: int) -> Parsed:
    parsed: Parsed = parse(text, parsing_timeout=seconds, raise_on_error=True)
    return parsed


def _with_plain_numbers(text: str) -> str:
    """Writes scientific notation out. math-verify would read only the mantissa, or take `e` for Euler's number."""

    def written_out(number: re.Match[str]) -> str:
        return format(Decimal(f"{number['mantissa'].replace(',', '')}e{number['exponent']}"), "f")

    text = _FULL_WIDTH.sub(lambda wide: unicodedata.normalize("NFKC", wide[0]), text)
    text = _SUPERSCRIPT.sub(r"^{\g<0>}", text).translate(_PLAIN_SIGNS)
    return _POWER_OF_TEN.sub(written_out, _E_NOTATION.sub(written_out, text))


def _equal(expected: Parsed, actual: Parsed, seconds: int) -> bool:
    """Whether the two are equal.

    math-verify rounds to a number of decimals, so what passes is tried again with enough for the smallest number.
    """
    if not verify(expected, actual, float_rounding=_DIGITS, timeout_seconds=seconds, raise_on_error=True):
        return False
    with time_limit(seconds):
        numbers = (number for expression in (*expected, *actual) for number in _numbers(expression))
        zeros = max(map(_leading_zeros, numbers), default=0)
    if not zeros:
        return True
    precision = {"float_rounding": _DIGITS + zeros, "numeric_precision": _WORKING_DIGITS + zeros}
    return bool(verify(expected, actual, **precision, timeout_seconds=seconds, raise_on_error=True))


def _numbers(expression: Any) -> Iterator[Any]:
    """Yields the expression's largest parts that have no variable."""
    if getattr(expression, "is_number", False):
        yield expression
        return
    is_matrix = hasattr(expression, "flat")
    for part in expression.flat() if is_matrix else getattr(expression, "args", ()):
        yield from _numbers(part)


def _leading_zeros(number: Any) -> int:
    """Counts the zeros between the decimal point and the number's first other digit."""
    size = abs(number.doit().evalf())
    return max(0, -Decimal(str(size)).adjusted() - 1) if size.is_Float and size else 0
