"""The process that runs the solution, and does with its objects what the tests ask for."""

import __future__

import os
import random
import sys
import textwrap
import warnings
from collections import deque
from collections.abc import Awaitable
from contextlib import suppress
from functools import cache, partial
from types import CodeType, ModuleType
from typing import Any, NoReturn

from nrl_pod.grader import values
from nrl_pod.grader.peer import SHARED_OPERATIONS, Operations, Peer
from nrl_pod.grader.remote_objects import RemoteObject
from nrl_pod.grader.task import SOLUTION_MODULE

_INDENT = "    "


def serve(pipes: tuple[int, int]) -> None:
    """Serves the tests' process until that ends."""
    module = ModuleType(SOLUTION_MODULE)  # It is not `__main__`, so a block that is guarded by that does not run.
    module.__file__ = f"{SOLUTION_MODULE}.py"
    sys.modules[SOLUTION_MODULE] = module
    os.register_at_fork(after_in_child=partial(_let_go_of, pipes))
    namespace = vars(module)
    operations: Operations = {
        **SHARED_OPERATIONS,
        "can_read_tests": _can_read_tests,
        "load": partial(_load, namespace),
        "lookup": lambda name: (name in namespace, namespace.get(name)),
        "getattr": getattr,
        "setattr": setattr,
        "isinstance": isinstance,
        "enter": lambda manager: manager.__enter__(),
        "exit": lambda manager, *error: manager.__exit__(*error),
        "await": _run_awaitable,
        "plain": values.plain_value,
        "state": lambda value: _state(value, set()),
    }
    Peer(pipes, namespace, operations, RemoteObject, _exit, trusts_other_side=True).connection.serve_until_reply()


def _let_go_of(pipes: tuple[int, int]) -> None:
    """A child that kept the pipes open would make the tests wait for a solution that has ended."""
    null = os.open(os.devnull, os.O_RDWR)
    for pipe in pipes:
        os.dup2(null, pipe, inheritable=False)
    os.close(null)


def _exit(_: str) -> NoReturn:
    os._exit(1)


def _can_read_tests() -> bool:
    """Whether this process may read the memory of the tests' process, or of the one that has passed them on."""
    for process_id in (os.getppid(), 1):
        with suppress(OSError):
            os.close(os.open(f"/proc/{process_id}/mem", os.O_RDONLY))
            return True
    return False


def _load(namespace: dict[str, Any], code: str, prompt_code: str, entry_name: str) -> None:
    random.seed(0)
    exec(compile_prompt_code(prompt_code), namespace)
    namespace.pop(entry_name, None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compiled = _compile_solution(code, prompt_code, entry_name)
    exec(compiled, namespace)


def compile_prompt_code(source: str) -> CodeType:
    """Compiles it with annotations left unevaluated, since a prompt may not import what they name."""
    flags = __future__.annotations.compiler_flag
    compiled: CodeType = compile(source, "prompt", "exec", flags=flags, dont_inherit=True)
    return compiled


def _compile_solution(code: str, prompt_code: str, entry_name: str) -> CodeType:
    """Compiles the code as a module, or else as the body of the function that the prompt ends with."""
    whole = partial(compile, textwrap.dedent(code) if code[:1].isspace() else code, "solution.py", "exec", optimize=0)
    if not prompt_code:
        return whole()
    with suppress(SyntaxError):
        compiled: CodeType = whole()
        if entry_name in compiled.co_names:
            return compiled
    # The body is indented already, or not at all, or in all lines but the first, whose spaces were stripped.
    bodies = [code] if code[:1].isspace() else [textwrap.indent(code, _INDENT), _INDENT + code]
    for body in bodies:
        with suppress(SyntaxError):
            return compile_prompt_code(f"{prompt_code}\n{body}")
    return whole()


def _run_awaitable(awaitable: Awaitable[Any]) -> Any:
    return _event_loop().run_until_complete(awaitable)


@cache
def _event_loop() -> Any:
    import asyncio  # It takes longer than most solutions.

    return asyncio.new_event_loop()


def _state(value: Any, ancestor_ids: set[int]) -> Any:
    """Returns what an object of the solution's classes holds, at any depth."""
    if id(value) in ancestor_ids:
        return None
    ancestor_ids = ancestor_ids | {id(value)}
    if isinstance(value, dict):
        return {key: _state(item, ancestor_ids) for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return [_state(item, ancestor_ids) for item in value]
    if type(value).__module__ != SOLUTION_MODULE:
        plain = values.plain_value(value)
        return plain if values.is_plain(plain) else type(value).__name__
    slots = [name for base in type(value).__mro__ for name in getattr(base, "__slots__", ())]
    attributes = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    return _state(attributes, ancestor_ids)
