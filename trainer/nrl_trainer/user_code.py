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

_NRL_PREFIX = "nrl_trainer."
_INSTALL_HINT = "add its package to spec.code.packages"


class UserImportError(UserError):
    """A user's module cannot be imported. A package that could not be installed may be the reason."""


def load(name: str, project: Path, field: str) -> Callable[..., Any]:
    """Imports the function `module:function` from the project's folder. `field` begins the line of an error."""
    forking.drop_rays_handler_in_children()
    module_name, _, attribute = name.partition(":")
    module = _import_module(module_name, project, field)
    function: Callable[..., Any] | None = getattr(module, attribute, None)
    if not callable(function):
        functions = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        hint = f"; {suggestion(attribute, functions)}" if functions else ""
        location = getattr(module, "__file__", None) or module
        raise UserError(one_line(f"{field}: {location} has no function {attribute}{hint}"))
    return function


def source_of(function: Callable[..., Any]) -> bytes:
    """Returns the contents of the file that defines the function, or nothing if there is none."""
    path = getattr(inspect.getmodule(function), "__file__", None)
    return Path(path).read_bytes() if path and Path(path).is_file() else b""


def accepted_arguments(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """Returns those of the offered arguments that the function names, or all if it takes `**`."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return offered
    return {name: value for name, value in offered.items() if name in parameters}


def required_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    named = [parameter for parameter in parameters if parameter.kind not in variadic]
    return [parameter for parameter in named if parameter.default is parameter.empty]


def _import_module(name: str, project: Path, field: str) -> ModuleType:
    """Imports a module with the project first on the path. Afterwards it is last, so that it hides no library."""
    folder = str(project)
    if not name.startswith(_NRL_PREFIX):
        sys.path.insert(0, folder)
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:  # The user's module can raise anything.
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and f"{name}.".startswith(f"{missing}."):  # The module itself, and not one that it imports.
            hint = _missing_module_hint(missing, name, project)
            message = f"{field}: cannot import {name}: there is no module {missing}; {hint}"
            raise UserImportError(one_line(message)) from None
        if missing:
            hint = f"{_INSTALL_HINT}, or its file to the project"
        else:
            hint = f"mend {_last_user_line(error, project) or 'it'}"
        reason = one_line(f"{type(error).__name__}: {error}", 400)
        raise UserImportError(f"{field}: cannot import {name}: {reason}; {hint}") from error
    finally:
        sys.path[:] = [*(entry for entry in sys.path if entry != folder), folder]


def _missing_module_hint(missing: str, name: str, project: Path) -> str:
    """Suggests a similar module, or how to add it. `missing` is the first part of `name` that is not there."""
    parent, dot, last = missing.rpartition(".")
    folders = map(Path, getattr(sys.modules.get(parent), "__path__", ())) if parent else [project]
    paths = (path for folder in folders if folder.is_dir() for path in folder.iterdir())
    modules = [path.stem for path in paths if path.stem.isidentifier() and (path.suffix == ".py" or path.is_dir())]
    if similar := nearest(last, sorted(modules)):
        return f"did you mean {parent}{dot}{similar}{name.removeprefix(missing)}?"
    return f"put {missing.replace('.', '/')}.py in the project's folder, or {_INSTALL_HINT}"


def _last_user_line(error: BaseException, project: Path) -> str | None:
    """Returns `file:line` of the last of the user's own lines that ran."""
    lines = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        lines.append((error.filename, error.lineno))
    for file, line in reversed(lines):
        if Path(file).is_relative_to(project):
            return f"{Path(file).relative_to(project)}:{line}"
    return None
