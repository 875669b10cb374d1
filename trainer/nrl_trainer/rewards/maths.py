"""The reward `math`: 1 when math-verify finds the reply's answer equal to the row's."""

from decimal import Decimal
from functools import lru_cache
from typing import Any

from math_verify import parse, verify
from math_verify.errors import TimeoutException


def is_right(text: str, answer: object, seconds: int) -> bool:
    try:
        return _equal(_expected(_as_text(answer)), text, seconds)
    except TimeoutException as error:  # A BaseException, which would end the run where it should count as an error.
        raise TimeoutError("math-verify ran out of time") from error


def _equal(expected: Any, text: str, seconds: int) -> bool:
    try:
        given = parse(text, parsing_timeout=seconds, raise_on_error=True)
        return bool(verify(expected, given, timeout_seconds=seconds, raise_on_error=True))
    except (ValueError, TypeError, ArithmeticError, AttributeError):
        return False  # sympy can make nothing of this reply, so it is not the answer.


def _as_text(answer: object) -> str:
    return format(Decimal(repr(answer)), "f") if isinstance(answer, float) else str(answer)


@lru_cache(maxsize=4096)
def _expected(answer: str) -> Any:
    """Takes GSM8K's `#### 72`, a solution with a boxed result, or the bare result."""
    result = answer.rpartition("####")[2].strip()
    delimited = "\\boxed" in result or "$" in result.replace("\\$", "")
    parsed = (None if delimited else parse(f"\\boxed{{{result}}}")) or parse(result)
    if not parsed:
        raise ValueError(f"the row's answer holds no mathematics: {result[:80]!r}")
    return parsed
