"""Finds the functions that a manifest names as `module:function`, and calls them with what they ask for."""

import importlib
import inspect
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from nrl_api.errors import UserError, nearest, one_line, suggestion
from nrl_trainer import forking

_OURS = "nrl_trainer."
_INSTALL = "add its package to spec.code.packages"


class UserImportError(UserError):
    """Which a package that could not be installed may explain."""


def load(name: str, project: Path, field: str) -> Callable[..., Any]:
    """`field` begins the line of an error."""
    forking.drop_rays_handler_in_children()
    module_name, _, attribute = name.partition(":")
    module = _module(module_name, project, field)
    function: Callable[..., Any] | None = getattr(module, attribute, None)
    if not callable(function):
        known = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        hint = f"; {suggestion(attribute, known)}" if known else ""
        where = getattr(module, "__file__", None) or module
        raise UserError(one_line(f"{field}: {where} has no function {attribute}{hint}"))
    return function


def source_of(function: Callable[..., Any]) -> bytes:
    """The file that defines it."""
    path = getattr(inspect.getmodule(function), "__file__", None)
    return Path(path).read_bytes() if path and Path(path).is_file() else b""


def accepted_arguments(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """The arguments that it names, or all if it takes `**`."""
    parameters = inspect.signature(function).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return offered
    return {name: value for name, value in offered.items() if name in parameters}


def required_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return [each for each in named if each.default is each.empty]


def _module(name: str, project: Path, field: str) -> ModuleType:
    """The folder comes first for this import and last afterwards, so that no file in it hides a library from us."""
    folder = str(project)
    if not name.startswith(_OURS):
        sys.path.insert(0, folder)
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:  # The user's module can raise anything.
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and f"{name}.".startswith(f"{missing}."):
            raise UserImportError(
                one_line(f"{field}: cannot import {name}: {_absent(missing, name, project)}")
            ) from None
        way_out = f"{_INSTALL}, or its file to the project" if missing else f"mend {_place(error, project) or 'it'}"
        what = one_line(f"{type(error).__name__}: {error}", 400)
        raise UserImportError(f"{field}: cannot import {name}: {what}; {way_out}") from error
    finally:
        sys.path[:] = [*(entry for entry in sys.path if entry != folder), folder]


def _absent(missing: str, name: str, project: Path) -> str:
    """`missing` is the first part of `name` that is not there."""
    parent, dot, last = missing.rpartition(".")
    folders = map(Path, getattr(sys.modules.get(parent), "__path__", ())) if parent else [project]
    entries = (entry for folder in folders if folder.is_dir() for entry in folder.iterdir())
    known = [each.stem for each in entries if each.stem.isidentifier() and (each.suffix == ".py" or each.is_dir())]
    if close := nearest(last, sorted(known)):
        return f"there is no module {missing}; did you mean {parent}{dot}{close}{name.removeprefix(missing)}?"
    return f"there is no module {missing}; put {missing.replace('.', '/')}.py in the project's folder, or {_INSTALL}"


def _place(error: BaseException, project: Path) -> str | None:
    """The last of the user's own lines that ran."""
    lines = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        lines.append((error.filename, error.lineno))
    own = [f"{Path(file).relative_to(project)}:{line}" for file, line in lines if Path(file).is_relative_to(project)]
    return own[-1] if own else None
