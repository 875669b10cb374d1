"""Reads Python tests without running them: whether they can fail, and which names are the solution's."""

import ast
import builtins
import symtable
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nrl_api.errors import UserError
from nrl_pod.grader import pytest_stand_in
from nrl_pod.grader.task import SOLUTION_MODULE

_CHECK = "check"  # HumanEval's tests define this function, and leave it to the harness to call it.
# Tests often use these names and count on the solution to import them, which would let it supply false ones.
_IMPORT_BY_NAME = {
    **{name: f"from collections import {name}" for name in ("Counter", "OrderedDict", "defaultdict", "deque")},
    **{name: f"from typing import {name}" for name in ("Any", "Callable", "Dict", "List", "Optional", "Set", "Tuple")},
    **{name: f"from math import {name}" for name in ("inf", "isclose")},
    "namedtuple": "from collections import namedtuple",
    "deepcopy": "from copy import deepcopy",
    "Decimal": "from decimal import Decimal",
    "Fraction": "from fractions import Fraction",
}
_IMPORT_BY_ALIAS = {"np": "import numpy as np", "numpy": "import numpy", "pytest": "import pytest"}
# Tests put these around the call that they test.
_WRAPPERS = ("abs", "all", "any", "bool", "float", "int", "len", "list", "round", "set", "sorted", "str", "tuple")
_PYTEST_MARKS = tuple(vars(pytest_stand_in.mark))

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


@dataclass(frozen=True)
class SourceTests:
    """Tests in Python, with what the grader must know of them. `nrl_pod.grader.task.Task` explains the fields."""

    sources: list[str]
    prompt_code: str
    entry_name: str
    imports: list[str]
    implied_imports: list[str]
    shadowed_builtins: list[str]


def analyze(sources: Sequence[str], prompt_code: str, entry_point: str) -> SourceTests:
    """Raises a UserError unless the tests compile, use the solution, and have an assertion that runs."""
    entry_name = entry_name_of(entry_point)
    with warnings.catch_warnings(action="ignore"):
        sources = _with_call_of_check(sources, entry_point)
        statements = [statement for source in sources for statement in _parse(source).body]
        prompt_statements = [
            statement for statement in _parse(prompt_code).body if getattr(statement, "name", None) != entry_name
        ]
        used, defined = _global_names(sources)
        defined |= _global_names([prompt_code])[1] - {entry_name}
    nodes = [node for statement in statements for node in ast.walk(statement)]
    undefined = {name for name in used - defined if not name.startswith("__")}

    modules = {name for name in undefined - {entry_name} if _is_used_as_module(name, nodes)}
    library_names = {name for name in undefined if name in _IMPORT_BY_NAME or hasattr(builtins, name)} - {entry_name}
    solution_names = undefined - modules - library_names
    if not solution_names and not any(map(_imports_solution, nodes)):
        solution_names = _tested_library_names(nodes, library_names)
        if not solution_names:
            raise UserError("the tests use nothing of the solution, since they define every name themselves")

    _require_assertion(statements, prompt_statements)
    _require_runnable(statements, nodes, solution_names)
    implied_imports = [_IMPORT_BY_ALIAS.get(name, f"import {name}") for name in modules]
    implied_imports += [_IMPORT_BY_NAME[name] for name in library_names - solution_names if name in _IMPORT_BY_NAME]
    return SourceTests(
        sources=list(sources),
        prompt_code=prompt_code,
        entry_name=entry_name,
        imports=list(dict.fromkeys(_required_imports(statements))),
        implied_imports=sorted(implied_imports),
        shadowed_builtins=sorted(name for name in solution_names if hasattr(builtins, name)),
    )


def entry_name_of(entry_point: str) -> str:
    """Returns the name that the solution must define for an entry point such as `add` or `Solution().add`."""
    name = entry_point.partition("(")[0].partition(".")[0]
    if entry_point and not name.isidentifier():
        raise UserError(f"entry_point must be the name of a function, and is {entry_point!r}")
    return name


def _parse(source: str) -> ast.Module:
    try:
        compile(source, "tests", "exec", dont_inherit=True)  # It finds more than the parser, as a stray `return`.
        return ast.parse(source)
    except SyntaxError as error:
        line = f" in line {error.lineno}, {error.text.strip()[:80]!r}" if error.text else ""
        raise UserError(f"the tests are not valid Python: {error.msg}{line}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise UserError(f"the tests are not valid Python: {error}") from None


def _with_call_of_check(sources: Sequence[str], entry_point: str) -> list[str]:
    """Adds a call after each source that defines `check`, unless the tests call it themselves."""
    if not entry_point:
        return list(sources)
    modules = [_parse(source) for source in sources]
    if any(_CHECK in _loaded_names(module) for module in modules):
        return list(sources)
    completed = []
    for source, module in zip(sources, modules, strict=True):
        completed.append(source)
        if any(isinstance(statement, ast.FunctionDef) and statement.name == _CHECK for statement in module.body):
            completed.append(f"{_CHECK}({entry_point})")
    return completed


def _global_names(sources: Sequence[str]) -> tuple[set[str], set[str]]:
    """Returns the module's names that the sources read, and those that they bind."""
    used = set()
    defined = set()
    tables = [symtable.symtable(source, "tests", "exec") for source in sources]
    while tables:
        table = tables.pop()
        tables += table.get_children()
        for symbol in table.get_symbols():
            is_global = symbol.is_global() or table.get_type() == "module"
            if is_global and symbol.is_referenced():
                used.add(symbol.get_name())
            if is_global and (symbol.is_assigned() or symbol.is_imported()):
                defined.add(symbol.get_name())
    return used, defined


def _loaded_names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def _is_name(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _is_used_as_module(name: str, nodes: list[ast.AST]) -> bool:
    """Whether the name is a library's, and the tests only take its attributes, as in `math.isclose`."""
    if name not in sys.stdlib_module_names and name not in _IMPORT_BY_ALIAS:
        return False
    num_attributes = sum(isinstance(node, ast.Attribute) and _is_name(node.value, name) for node in nodes)
    return num_attributes == sum(_is_name(node, name) for node in nodes)


def _imports_solution(node: ast.AST) -> bool:
    if isinstance(node, ast.ImportFrom):
        return node.module == SOLUTION_MODULE and node.names[0].name != "*"
    return isinstance(node, ast.Import) and any(alias.name == SOLUTION_MODULE for alias in node.names)


def _tested_library_names(nodes: list[ast.AST], library_names: set[str]) -> set[str]:
    """Returns the names of Python's own that the tests take as their subject, as in `assert sum(1, 2) == 3`."""
    tested = set()
    for node in nodes:
        if isinstance(node, ast.Assert):
            subject = node.test.left if isinstance(node.test, ast.Compare) else node.test
        elif isinstance(node, ast.Call) and _is_assertion(node) and node.args:
            subject = node.args[0]
        else:
            continue
        calls = [call for call in ast.walk(subject) if isinstance(call, ast.Call)]
        called = [call.func.id for call in calls if isinstance(call.func, ast.Name)]
        tested.update([name for name in called if name not in (*_WRAPPERS, "isclose")][:1] or called[-1:])
    return tested & library_names or {name for name in library_names if name in _IMPORT_BY_NAME and name[0].isupper()}


def _is_assertion(node: ast.AST) -> bool:
    if isinstance(node, ast.Assert):
        is_true_constant = isinstance(node.test, ast.Constant) and bool(node.test.value)
        return not is_true_constant and not (isinstance(node.test, ast.Tuple) and node.test.elts)
    if isinstance(node, ast.Call):
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        return name.startswith("assert") or name in ("raises", "fail")
    return isinstance(node, ast.Raise)


def _runs_by_itself(statement: ast.stmt) -> bool:
    """Whether a statement of the module runs although nothing calls it. `nrl_pod.grader.collection` finds tests so."""
    if isinstance(statement, ast.ClassDef):
        return statement.name.startswith("Test") or any("Test" in ast.unparse(base) for base in statement.bases)
    return not isinstance(statement, _Function) or statement.name.startswith("test")


def _require_assertion(statements: list[ast.stmt], prompt_statements: list[ast.stmt]) -> None:
    definitions = [statement for statement in (*prompt_statements, *statements) if isinstance(statement, _Definition)]
    reached = list(filter(_runs_by_itself, statements))
    for statement in reached:  # The list grows by the definitions that its statements name.
        if any(map(_is_assertion, ast.walk(statement))):
            return
        names = _loaded_names(statement)
        reached += [definition for definition in definitions if definition.name in names and definition not in reached]
    for definition in definitions:
        if definition in statements and any(map(_is_assertion, ast.walk(definition))):
            remedy = "give the row an entry_point" if definition.name == _CHECK else "begin its name with test"
            raise UserError(f"the tests assert only in {definition.name}, which nothing calls; call it, or {remedy}")
    raise UserError("the tests assert nothing, so any solution would pass; write them as `assert f(1) == 2`")


def _require_runnable(statements: list[ast.stmt], nodes: list[ast.AST], solution_names: set[str]) -> None:
    """Refuses what would make every solution fail, or would leave a test out."""
    for node in nodes:
        if isinstance(node, ast.Attribute):
            is_unknown = _is_name(node.value, "pytest") and node.attr not in pytest_stand_in.__all__
            is_mark = isinstance(node.value, ast.Attribute) and ast.unparse(node.value) == "pytest.mark"
            if is_unknown or (is_mark and node.attr not in _PYTEST_MARKS):
                offered = "raises, approx, fail and mark.parametrize"
                raise UserError(f"the tests use {ast.unparse(node)}; of pytest, they may use {offered}")
        if isinstance(node, ast.ClassDef) and any(getattr(base, "id", "") in solution_names for base in node.bases):
            raise UserError(f"the tests' class {node.name} derives from the solution's, which is in another process")
    called = {node.id for node in nodes if isinstance(node, ast.Name)}
    for statement in statements:
        if isinstance(statement, _Function) and statement.name.startswith("test") and statement.name not in called:
            required = statement.args.args[: len(statement.args.args) - len(statement.args.defaults)]
            if required and not statement.decorator_list:
                raise UserError(f"the test {statement.name} takes {required[0].arg}, and there are no fixtures")


def _required_imports(nodes: Sequence[ast.AST]) -> Iterator[str]:
    """Yields the import statements that must work: those outside of `try` and `if`, and not of the solution."""
    for node in nodes:
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and node.module != SOLUTION_MODULE):
            yield ast.unparse(node)
        elif not isinstance(node, ast.Try | ast.If | ast.expr):
            yield from _required_imports(list(ast.iter_child_nodes(node)))
