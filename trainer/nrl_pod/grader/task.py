"""What the trainer sends to the grader, and what the grader answers."""

from typing import TypedDict

SOLUTION_MODULE = "solution"  # Tests may import from it.
TESTS_MODULE = "__main__"

# The grader prints lines of `TOKEN WORD DETAIL`, with one of these words.
STARTED = "started"  # Until this line, none of the solution's code has run.
PASSED = "passed"
FAILED = "failed"
ERROR = "error"  # The tests or the sandbox are at fault, whatever the solution is.


class Task(TypedDict):
    """One solution with its tests."""

    token: str  # A secret that marks the grader's lines.
    seed: int
    code: str
    prompt_code: str  # Both processes run it first.
    entry_name: str  # What the solution must define although `prompt_code` does. It may be empty.
    tests: list[str]  # Sources that run one after another in one module.
    imports: list[str]  # The tests' import statements, which are tried before the solution starts.
    implied_imports: list[str]  # Statements for the library's names that the tests use without importing them.
    shadowed_builtins: list[str]  # The tests take these from the solution.
