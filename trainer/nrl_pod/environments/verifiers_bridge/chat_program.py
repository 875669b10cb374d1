"""Runs the program of verifiers' harnesses `null` and `bash` within the bridge. Only its tools run in the runtime.

verifiers would install it into each runtime from the network, and start a Python for each turn of a user.
"""

import asyncio
import sys
import tempfile
import traceback
import types
from collections.abc import Coroutine
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import httpx
from verifiers.v1.errors import SandboxError
from verifiers.v1.harnesses.utils import core
from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
from verifiers.v1.runtimes import ProgramResult

NAME = "nrl-chat-program"  # It stands for the program in a command.


@dataclass(frozen=True)
class _Run:
    arguments: Any
    runtime: Any
    variables: dict[str, str]
    loop: asyncio.AbstractEventLoop

    def wait_for(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """The program calls its tools in threads."""
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()


_RUN: ContextVar[_Run] = ContextVar("run")


def is_source(script: str | bytes) -> bool:
    return bool(script == CHAT_PROGRAM_SOURCE)


async def run(argv: list[str], runtime: Any, variables: dict[str, str]) -> Any:
    """Returns the program's `ProgramResult`."""
    arguments = _parse(argv)
    with tempfile.TemporaryDirectory() as folder:
        if path := arguments.initial_messages_file:  # The harness has written it into the runtime.
            arguments.initial_messages_file = Path(folder, "messages.json")
            arguments.initial_messages_file.write_bytes(await runtime.read(path))
            await runtime.run(["rm", "--", path], {})
        _RUN.set(_Run(arguments, runtime, variables, asyncio.get_running_loop()))
        try:
            await _program().main()
        except SystemExit as ending:
            return ProgramResult(ending.code, "", traceback.format_exc())
        except Exception:  # noqa: BLE001 - as a process, it would end in this way
            return ProgramResult(1, "", traceback.format_exc())
    return ProgramResult(0, "", "")


def _parse(argv: list[str]) -> Any:
    original = sys.argv
    sys.argv = argv
    try:
        return core.parse_args()
    finally:
        sys.argv = original


@cache
def _program() -> Any:
    program = sys.modules[NAME] = types.ModuleType(NAME)
    exec(CHAT_PROGRAM_SOURCE, vars(program))
    limits = httpx.Limits(max_connections=None)
    http_client = vars(program)["DefaultAsyncHttpxClient"](trust_env=False, limits=limits)
    vars(program).update(
        parse_args=lambda: _RUN.get().arguments,
        run_bash=_run_bash,
        run_edit=_run_edit,
        DefaultAsyncHttpxClient=lambda **_: http_client,  # The program never closes its own.
    )
    return program


def _run_bash(command: object) -> str:
    if not isinstance(command, str) or "\0" in command:
        return "error: 'command' must be a string without a NUL character"
    current = _RUN.get()
    try:
        result = current.wait_for(current.runtime.run(["bash", "-c", command], current.variables))
    except SandboxError as error:  # The worker ends the episode itself if the sandbox is lost.
        return f"error: {error}"
    return str(result.stdout + result.stderr)


def _run_edit(path: object, old_text: object, new_text: object) -> str:
    """Lets verifiers' own tool edit a copy of the runtime's file."""
    if not isinstance(path, str) or not path:
        return "error: 'path' is required"
    current = _RUN.get()
    with tempfile.NamedTemporaryFile() as copy:
        try:
            original = current.wait_for(current.runtime.read(path))
            Path(copy.name).write_bytes(original)
            message: str = core.run_edit(copy.name, old_text, new_text)
            if (edited := Path(copy.name).read_bytes()) != original:
                current.wait_for(current.runtime.write(path, edited))
        except (SandboxError, OSError) as error:
            return f"error: could not edit {path}: {error}"
        return message.replace(copy.name, path)
