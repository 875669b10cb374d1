"""Runs the test functions and classes that a module defines, as pytest and unittest would."""

import sys
from collections.abc import Callable
from types import CoroutineType, FunctionType, GeneratorType
from typing import Any

from nrl_pod.grader.pytest_stand_in import CASES


def run_if_test(name: str, value: Any) -> None:
    """Runs one of the module's own definitions, if it is a test. It raises unless the test holds."""
    unittest = sys.modules.get("unittest")
    is_class = issubclass(type(value), type)
    if is_class and unittest and issubclass(value, unittest.TestCase):
        _run_test_case(value)
    elif is_class and name.startswith("Test"):
        _run_class(value)
    elif type(value) is FunctionType and name.startswith("test") and not _is_helper(value):
        for case in getattr(value, CASES, [{}]):
            _call(value, case)


def _is_helper(function: FunctionType) -> bool:
    """Whether it has parameters that only its callers fill, whatever its name."""
    return not hasattr(function, CASES) and function.__code__.co_argcount > len(function.__defaults__ or ())


def _run_class(cls: Any) -> None:
    _call_hook(cls, "setup_class", cls)
    for name in dir(cls):
        if name.startswith("test") and callable(getattr(cls, name)):
            for class_case in getattr(cls, CASES, [{}]):
                for case in getattr(getattr(cls, name), CASES, [{}]):
                    instance = cls()
                    method = getattr(instance, name)
                    _call_hook(instance, "setup_method", method)
                    _call(method, class_case | case)
                    _call_hook(instance, "teardown_method", method)
    _call_hook(cls, "teardown_class", cls)


def _call_hook(owner: Any, name: str, subject: Any) -> None:
    """Calls a hook if there is one. As in pytest, it may leave out the parameter for its subject."""
    if hook := getattr(owner, name, None):
        num_parameters = hook.__code__.co_argcount - hasattr(hook, "__self__")
        hook(*[subject][:num_parameters])


def _call(test: Callable[..., Any], arguments: dict[str, Any]) -> None:
    result = test(**arguments)
    if isinstance(result, CoroutineType):
        import asyncio

        asyncio.run(result)
    elif isinstance(result, GeneratorType):
        list(result)


def _run_test_case(cls: Any) -> None:
    import unittest

    result = unittest.TestResult()
    result.failfast = True
    unittest.defaultTestLoader.loadTestsFromTestCase(cls).run(result)
    for test, traceback_text in (*result.failures, *result.errors):
        raise AssertionError(f"{test.id().rpartition('.')[2]}: {traceback_text.strip().splitlines()[-1]}")
    for test, reason in result.skipped:
        method = getattr(cls, test.id().rpartition(".")[2], None)
        if not any(getattr(marked, "__unittest_skip__", False) for marked in (cls, method)):
            raise AssertionError(f"a test was skipped as it ran: {reason}")
    if not result.wasSuccessful():
        raise AssertionError("a test that should fail has passed")
