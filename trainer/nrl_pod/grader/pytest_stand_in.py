"""The part of pytest that a task's tests commonly use. They get it as `pytest`, which most images do not have."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

__all__ = ["approx", "fail", "main", "mark", "param", "raises"]
CASES = "_parametrized_cases"  # The attribute of a test function that has the keyword arguments for each call.
_DEFAULT_RELATIVE_TOLERANCE = 1e-6
_DEFAULT_ABSOLUTE_TOLERANCE = 1e-12


def fail(reason: str = "", **_: object) -> NoReturn:
    raise AssertionError(reason)


def main(*_: object, **__: object) -> int:
    """Does nothing, since the grader runs the tests afterwards."""
    return 0


class raises:
    """Requires that its block raises an exception."""

    def __init__(self, expected: Any, *call: Any, match: str | None = None, **keywords: Any) -> None:
        self._expected = expected
        self._pattern = match
        if call:
            with self:
                call[0](*call[1:], **keywords)

    def __enter__(self) -> "raises":
        return self

    def __exit__(self, cls: type | None, error: BaseException | None, _: object) -> bool:
        if cls is None:
            fail("it did not raise")
        if not issubclass(cls, self._expected):
            return False
        self.type = cls
        self.value = error
        return self._pattern is None or self.match(self._pattern)

    def match(self, pattern: str) -> bool:
        if not re.search(pattern, str(self.value)):
            fail(f"the error does not match {pattern!r}")
        return True


class approx:
    """Equals the numbers that are near to a number, or to those in a sequence or a mapping."""

    __array_ufunc__ = None  # numpy then leaves `==` to this class.

    def __init__(self, expected: Any, rel: float | None = None, abs: float | None = None, nan_ok: bool = False) -> None:
        default_relative = _DEFAULT_RELATIVE_TOLERANCE if abs is None else 0
        self._expected = expected
        self._relative = default_relative if rel is None else rel
        self._absolute = _DEFAULT_ABSOLUTE_TOLERANCE if abs is None else abs
        self._nan_ok = nan_ok

    def __eq__(self, actual: object) -> bool:
        return self._is_near(actual, self._expected)

    def _is_near(self, actual: Any, expected: Any) -> bool:
        if isinstance(expected, Mapping):
            has_keys = isinstance(actual, Mapping) and actual.keys() == expected.keys()
            return has_keys and all(self._is_near(actual[key], expected[key]) for key in expected)
        if hasattr(expected, "__len__") and not isinstance(expected, str | bytes):
            has_length = hasattr(actual, "__len__") and len(actual) == len(expected)
            return has_length and all(self._is_near(actual[index], item) for index, item in enumerate(expected))
        if actual == expected or (self._nan_ok and actual != actual and expected != expected):
            return True
        try:
            tolerance = max(self._relative * float(abs(expected)), self._absolute)
            return bool(abs(actual - expected) <= tolerance < float("inf"))
        except TypeError:
            return False


class _Case(NamedTuple):
    values: tuple[Any, ...]


def param(*values: Any, id: str | None = None) -> _Case:
    del id
    return _Case(values)


def _parametrize(names: str | Sequence[str], cases: Iterable[Any], ids: object = None) -> Callable[[Any], Any]:
    del ids
    listed = names.replace(",", " ").split() if isinstance(names, str) else list(names)
    takes_bare_values = isinstance(names, str) and len(listed) == 1
    own_cases = []
    for case in cases:
        values = case.values if isinstance(case, _Case) else [case] if takes_bare_values else case
        own_cases.append(dict(zip(listed, values, strict=True)))

    def decorate(function: Any) -> Any:
        setattr(function, CASES, [earlier | own for earlier in getattr(function, CASES, [{}]) for own in own_cases])
        return function

    return decorate


mark = SimpleNamespace(parametrize=_parametrize, asyncio=lambda function: function)
