"""The reward `math`: 1 when math-verify finds the reply's answer equal to the row's."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

from math_verify import parse, verify
from math_verify.errors import TimeoutException

_WITH_EXPONENT = re.compile(r"-?\d+(\.\d+)?[eE][-+]?\d{1,3}")


def is_right(text: str, answer: object, seconds: int) -> bool:
    try:
        answers = answer if isinstance(answer, list) else [answer]
        return any(_equal(_expected(_as_text(each)), text, seconds) for each in answers)
    except TimeoutException as error:  # A BaseException, which would end the run where it should count as an error.
        raise TimeoutError("math-verify ran out of time") from error


def _equal(expected: Any, text: str, seconds: int) -> bool:
    try:
        given = parse(text, parsing_timeout=seconds, raise_on_error=True)
        return bool(verify(expected, given, timeout_seconds=seconds, raise_on_error=True))
    except (ValueError, TypeError, ArithmeticError, AttributeError):
        return False  # sympy can make nothing of this reply, so it is not the answer.


def _as_text(answer: object) -> str:
    """math-verify would take the e of 1e-05 for Euler's number."""
    text = str(answer).strip()
    return format(Decimal(text), "f") if _WITH_EXPONENT.fullmatch(text) else text


@lru_cache(maxsize=4096)
def _expected(answer: str) -> Any:
    """Takes GSM8K's `#### 72`, a solution with a boxed result, or the bare result."""
    result = answer.rpartition("####")[2].strip()
    delimited = "\\boxed" in result or "$" in result.replace("\\$", "")
    parsed = (None if delimited else parse(f"\\boxed{{{result}}}")) or parse(result)
    if not parsed:
        raise ValueError(f"the row's answer holds no mathematics: {result[:80]!r}")
    return parsed
