"""The process that runs the tests, and alone gives the verdict."""

import builtins
import io
import json
import os
import random
import re
import sys
import threading
from contextlib import suppress
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

from nrl_pod.grader import collection, exceptions, pytest_stand_in
from nrl_pod.grader.peer import SHARED_OPERATIONS, Operations, Peer
from nrl_pod.grader.remote_objects import SolutionObject, as_class, is_remote
from nrl_pod.grader.solution_process import compile_prompt_code
from nrl_pod.grader.task import ERROR, FAILED, PASSED, SOLUTION_MODULE, STARTED, TESTS_MODULE, Task

_CLASS_NAME = re.compile("[A-Z][A-Za-z0-9]*")
_FILE_NAME = "tests"


class Grader:
    """Runs one task. It ends the process with its verdict, so that no handler of the tests can undo a failure."""

    def __init__(self, task: Task, pipes: tuple[int, int], verdict_fd: int) -> None:
        self._task = task
        self._verdict_fd = verdict_fd
        self._verdict_lock = threading.Lock()
        self._has_started = False
        self._num_idle_requests = 0  # Those that only load the solution or fetch one of its functions.
        self._module = ModuleType(TESTS_MODULE)
        self._namespace = vars(self._module)
        operations: Operations = {
            **SHARED_OPERATIONS,
            "getattr": _get_public_attribute,
            "setattr": _set_public_attribute,
        }
        self._peer = Peer(pipes, self._namespace, operations, SolutionObject, self._abort, trusts_other_side=False)

    def run(self) -> NoReturn:
        task = self._task
        try:
            parts = self._prepare()
            self._has_started = True
            self._report(STARTED, "")
            self._peer.ask("load", task["code"], task["prompt_code"], task["entry_name"])
            self._num_idle_requests = self._peer.num_requests
            for part in parts:
                self._run_part(part)
        except BaseException as error:  # noqa: BLE001 - the tests and the solution can raise anything
            self._abort(_describe_with_line(error))
        if self._peer.num_requests == self._num_idle_requests:
            self._end(ERROR, "they ran to their end without using the solution")
        self._end(PASSED, "")

    def _prepare(self) -> list[CodeType]:
        """Does all that needs no solution, so that an error in it is not held against one. Returns the tests' code."""
        task = self._task
        if self._peer.ask("can_read_tests"):
            self._end(ERROR, "this sandbox lets a process read another's memory, so it could not hide them")
        solution = ModuleType(SOLUTION_MODULE)
        vars(solution).update(__all__=[], __getattr__=self._solution_attribute)  # `import *` must hide no helper.
        sys.modules.update({TESTS_MODULE: self._module, SOLUTION_MODULE: solution, "pytest": pytest_stand_in})
        threading.excepthook = lambda raised: self._abort(_describe_with_line(raised.exc_value or RuntimeError()))

        fallbacks = _Fallbacks(vars(builtins))
        fallbacks.lookup = self._lookup
        for statement in task["imports"]:
            exec(statement, {})
        for statement in task["implied_imports"]:
            exec(statement, {}, fallbacks)
        for name in task["shadowed_builtins"]:
            del fallbacks[name]
        if unittest := sys.modules.get("unittest"):
            vars(unittest)["main"] = pytest_stand_in.main
        self._namespace.update(__builtins__=fallbacks, __file__=f"{_FILE_NAME}.py")
        exec(compile_prompt_code(task["prompt_code"]), self._namespace)
        self._namespace.pop(task["entry_name"], None)
        random.seed(task["seed"])
        return [compile(source, _FILE_NAME, "exec", dont_inherit=True, optimize=0) for source in task["tests"]]

    def _run_part(self, part: CodeType) -> None:
        earlier = dict(self._namespace)
        try:
            exec(part, self._namespace)
        except SystemExit as exit_request:  # It is the tests' own, as in `sys.exit(pytest.main())`.
            if exit_request.code:
                raise
        for name, value in list(self._namespace.items()):
            if value is not earlier.get(name) and not is_remote(value):
                collection.run_if_test(name, value)

    def _lookup(self, name: str) -> Any:
        """Returns what the solution has under a name that the tests use and do not define."""
        if not self._has_started:
            raise KeyError(name)
        is_defined, value = self._peer.ask("lookup", name)
        if not is_defined:
            self._abort(f"the solution does not define {name}")
        self._num_idle_requests += is_remote(value)
        return as_class(value) if _CLASS_NAME.fullmatch(name) else value

    def _solution_attribute(self, name: str) -> Any:
        if name.startswith("__") or not self._has_started:
            raise AttributeError(name)
        return self._lookup(name)

    def _abort(self, reason: str) -> NoReturn:
        self._end(FAILED if self._has_started else ERROR, reason)

    def _end(self, word: str, detail: str) -> NoReturn:
        with self._verdict_lock:
            try:
                self._report(word, detail)
            finally:
                os._exit(0)

    def _report(self, word: str, detail: str) -> None:
        os.write(self._verdict_fd, f"{self._task['token']} {word} {json.dumps(detail)}\n".encode())


class _Fallbacks(dict[str, Any]):
    """The tests' builtins. Python looks here last, so a name that is missing here is the solution's."""

    lookup: Any

    def __missing__(self, name: str) -> Any:
        return self.lookup(name)


def _get_public_attribute(target: Any, name: str) -> Any:
    _require_public(target, name)
    return getattr(target, name)


def _set_public_attribute(target: Any, name: str, value: Any) -> None:
    _require_public(target, name)
    setattr(target, name, value)


def _require_public(target: Any, name: str) -> None:
    """Lets the solution use what the tests made for it. Other attributes lead to frames, and so to expected values."""
    cls = type(target)
    is_test_case = any(base.__module__.startswith("unittest") for base in cls.__mro__)
    is_open = cls in (SimpleNamespace, io.StringIO, io.BytesIO) or (cls.__module__ == TESTS_MODULE and not is_test_case)
    if type(name) is not str or not (name == "__name__" or (is_open and not name.startswith("_"))):
        raise AttributeError("the solution may use only public attributes of the tests' own classes")


def _describe_with_line(error: BaseException) -> str:
    """Names an error, and the last line of the tests that it came through."""
    location = ""
    traceback = error.__traceback__
    while traceback:
        if traceback.tb_frame.f_code.co_filename == _FILE_NAME:
            location = f", in line {traceback.tb_lineno} of a test"
        traceback = traceback.tb_next
    with suppress(Exception):  # The text may need an object of the solution.
        return exceptions.describe(error) + location
    return type(error).__name__ + location
