"""Rebuilds the other process's exceptions, since `except` takes only a real class."""

import sys
from typing import Any

from nrl_pod.grader.task import SOLUTION_MODULE, TESTS_MODULE

_MAX_DESCRIPTION_LENGTH = 200
_TEXT = "_text_of_original"


def describe(error: BaseException) -> str:
    text = str(error)[:_MAX_DESCRIPTION_LENGTH]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def is_exception_class(value: Any) -> bool:
    return issubclass(type(value), type) and issubclass(value, Exception)


def parts_of(error: Exception) -> tuple[Any, ...]:
    """Returns the arguments of `build`."""
    return type(error), error.args, str(error), tuple(vars(error).items())


def build(cls: Any, arguments: tuple[Any, ...], text: str, attributes: tuple[tuple[str, Any], ...]) -> Exception:
    if not is_exception_class(cls):
        raise TypeError("the class of an exception is none")
    error: Exception = cls.__new__(cls, *arguments)  # Its `__init__` may take other arguments than it keeps.
    error.args = arguments
    vars(error).update({name: value for name, value in attributes if not name.startswith("_")}, **{_TEXT: text})
    return error


def parts_of_class(cls: type) -> tuple[Any, ...]:
    """Returns the arguments of `build_class`."""
    return cls.__module__, cls.__name__, tuple(filter(is_exception_class, cls.__bases__))


def known_class(namespace: dict[str, Any], module: str, name: str) -> type | None:
    """Returns this process's own class of that name, if it has one. `namespace` is that of its side's module.

    Those of unittest are left out, since they skip a test.
    """
    if module not in (SOLUTION_MODULE, TESTS_MODULE):
        namespace = getattr(sys.modules.get(module), "__dict__", {})
    cls: Any = namespace.get(name)
    if is_exception_class(cls) and not any(base.__module__.startswith("unittest") for base in cls.__mro__):
        return cls  # type: ignore[no-any-return]
    return None


def build_class(module: str, name: str, bases: tuple[Any, ...]) -> type:
    if not bases or not all(map(is_exception_class, bases)):
        raise TypeError("the base of an exception is none")
    return type(name, bases, {"__module__": module, "__str__": _original_text})


def _original_text(error: Exception) -> str:
    return str(vars(error).get(_TEXT, Exception.__str__(error)))
