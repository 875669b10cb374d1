"""Runs a solution against its tests in a sandbox. Whatever the solution does there is a verdict, and never an error."""

import importlib.util
import io
import json
import marshal
import secrets
import zipfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import nrl_pod.grader
from nrl_api.errors import UserError, one_line
from nrl_pod.grader import recursion, task
from nrl_trainer.rewards.code.analysis import SourceTests
from nrl_trainer.rewards.code.row_tests import Case
from nrl_trainer.rewards.leases import RewardSandbox
from nrl_trainer.sandboxes.protocol import CommandResult

_PYTHON = ("python3", "-s", "-B")
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1"}
_GRADER_PATH = "/tmp/grader.zip"
_GRADER_MAIN = """
import sys
if sys.version_info < (3, 10):
    sys.exit("it needs Python 3.10 or later, and the sandbox has %d.%d" % sys.version_info[:2])
from nrl_pod.grader.main import main
main()
"""
_PROGRAM_PATH = "solution.py"
_PROGRAM_LAUNCHER = f"""{Path(recursion.__file__).read_text("utf-8")}
allow_deep_recursion()
import random, runpy
random.seed(0)
runpy.run_path({_PROGRAM_PATH!r}, run_name="__main__")
"""
_UNCHECKED_BYTECODE_HEADER = importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)  # See PEP 552.
_MAX_REASON_LENGTH = 300


class Verdict(NamedTuple):
    """Whether a solution has passed, and if not, why."""

    passed: bool
    reason: str = ""


def run_source_tests(sandbox: RewardSandbox, code: str, tests: SourceTests, seconds: float, seed: int) -> Verdict:
    """Has the grader run the tests. Raises a UserError if they cannot be run on any solution."""
    token = secrets.token_hex(16)
    request = task.Task(
        token=token,
        seed=seed,
        code=code,
        prompt_code=tests.prompt_code,
        entry_name=tests.entry_name,
        tests=tests.sources,
        imports=tests.imports,
        implied_imports=tests.implied_imports,
        shadowed_builtins=tests.shadowed_builtins,
    )
    sandbox.write(_GRADER_PATH, _grader_archive())
    result = sandbox.run([*_PYTHON, _GRADER_PATH], json.dumps(request), seconds, env=_ENVIRONMENT)
    lines = [line.split(" ", 2) for line in result.stdout.split("\n")[:-1] if line.startswith(f"{token} ")]
    details = {word: _printable(json.loads(detail)) for _, word, detail in lines}
    if task.ERROR in details:
        raise UserError(f"the tests cannot be run in the sandbox: {details[task.ERROR]}")
    if task.STARTED not in details:
        raise UserError(f"the grader did not start in the sandbox: {_last_words(result)}")
    if task.PASSED in details and result.exit_code == 0:
        return Verdict(True)
    return Verdict(False, _last_words(result) if result.exit_code else details.get(task.FAILED, "it gave no verdict"))


def run_cases(sandbox: RewardSandbox, code: str, cases: list[Case], seconds: float) -> Verdict:
    """Runs the solution as a program for each case. The expected outputs never enter the sandbox."""
    probe = sandbox.run([*_PYTHON, "-S", "-c", ""])
    if probe.exit_code:
        raise UserError(f"Python did not start in the sandbox: {_last_words(probe)}")
    sandbox.write(_PROGRAM_PATH, code)
    for number, case in enumerate(cases, 1):
        given = case.input if case.input.endswith("\n") or not case.input else f"{case.input}\n"
        result = sandbox.run([*_PYTHON, "-c", _PROGRAM_LAUNCHER], given, seconds, env=_ENVIRONMENT)
        if result.exit_code:
            return Verdict(False, f"case {number}: {_last_words(result)}")
        if _lines(result.stdout) != _lines(case.output):
            return Verdict(False, f"case {number}: the output is wrong")
    return Verdict(True)


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.rstrip().split("\n")]


def _last_words(result: CommandResult) -> str:
    """Returns the last line of the standard error, where the sandbox also names a limit that was exceeded."""
    last_line = result.stderr.strip().rpartition("\n")[2]
    return _printable(last_line) or f"it ended with the code {result.exit_code}"


def _printable(text: str) -> str:
    """A solution chooses this text, and a NUL or a lone surrogate in it could not be stored."""
    return "".join(filter(str.isprintable, one_line(text, _MAX_REASON_LENGTH)))


@cache
def _grader_archive() -> bytes:
    """Returns the grader as a zip application. Only a Python of this one's version uses the bytecode in it."""
    sources = {"__main__.py": _GRADER_MAIN, "nrl_pod/__init__.py": ""}
    for path in Path(nrl_pod.grader.__file__).parent.glob("*.py"):
        sources[f"nrl_pod/grader/{path.name}"] = path.read_text("utf-8")
    contents = io.BytesIO()
    with zipfile.ZipFile(contents, "w") as archive:
        for name, source in sources.items():
            archive.writestr(name, source)
            bytecode = marshal.dumps(compile(source, name, "exec", dont_inherit=True))
            archive.writestr(f"{name}c", _UNCHECKED_BYTECODE_HEADER + bytecode)
    return contents.getvalue()
