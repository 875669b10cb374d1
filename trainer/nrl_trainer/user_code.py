"""Imports a reward's module from the user's project."""

import importlib
import sys
import traceback
from pathlib import Path
from types import ModuleType

from nrl_api.errors import UserError, nearest, one_line

_OURS = "nrl_trainer."
_INSTALL = "add its package to spec.code.packages"


class Unimportable(UserError):
    """Which a package that could not be installed may explain."""


def load(name: str, project: Path, field: str) -> ModuleType:
    """The folder comes first for this import and last afterwards, so that no file in it hides a library from us."""
    folder = str(project)
    if not name.startswith(_OURS):
        sys.path.insert(0, folder)
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:  # The user's module can raise anything.
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and f"{name}.".startswith(f"{missing}."):
            raise Unimportable(one_line(f"{field}: cannot import {name}: {_absent(missing, name, project)}")) from None
        way_out = f"{_INSTALL}, or its file to the project" if missing else f"mend {_place(error, project) or 'it'}"
        what = one_line(f"{type(error).__name__}: {error}", 400)
        raise Unimportable(f"{field}: cannot import {name}: {what}; {way_out}") from error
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
