"""The folder in each pod that holds a run's code. A snapshot has the same layout."""

import sys
from collections.abc import Sequence
from pathlib import Path

PROJECT = "project"  # The manifest's folder, or the repository.
DATA = "data"  # Holds the one file or folder that `data.train.path` names.
LIBRARIES = "libraries"  # Holds a folder for each of `code.libraries`, by its index, and in that the library's own.
PACKAGES = "packages"  # Holds a folder for each version of Python.


def packages_folder(code: Path) -> Path:
    return code / PACKAGES / sys.implementation.cache_tag


def import_root(library: Path) -> Path:
    """A library's folder is a package, or a checkout with or without `src`."""
    if (library / "__init__.py").is_file():
        return library.parent
    source = library / "src"
    return source if any(source.glob("*/__init__.py")) or any(source.glob("*.py")) else library


def python_path(first: Sequence[str], before: str | None) -> str:
    """A value for PYTHONPATH. An empty entry would mean the working folder."""
    return ":".join(dict.fromkeys(filter(None, [*first, *(before or "").split(":")])))
