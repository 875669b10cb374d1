"""The folder in each pod that holds a run's code. A snapshot has the same layout. Any Python from 3.10 runs this."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nrl_api.errors import UserError

PROJECT = "project"  # The manifest's folder, or the repository.
DATA = "data"  # Holds the data sets.
COPIES = f"{DATA}/copies.json"  # Where in this folder each is, by its path in the manifest.
LIBRARIES = "libraries"  # Holds a folder for each of `code.libraries`, by its index, and in that the library's own.
PACKAGES = "packages"  # Holds a folder for each version of Python.
COMMIT = "commit"  # A file.


@dataclass(frozen=True)
class CodeFolder:
    path: Path

    @classmethod
    def in_pod_folder(cls, door: str) -> "CodeFolder":
        return cls(Path(door, "code"))

    @property
    def packages(self) -> Path:
        return self.path / PACKAGES / sys.implementation.cache_tag

    @property
    def copies(self) -> dict[str, Path]:
        listed = json.loads((self.path / COPIES).read_bytes()) if (self.path / COPIES).exists() else {}
        return {named: self.path / place for named, place in listed.items()}

    @property
    def commit(self) -> str | None:
        return (self.path / COMMIT).read_text() if (self.path / COMMIT).exists() else None

    def project(self, named: str | None) -> Path | None:
        """`named` is `code.path`."""
        if named and not Path(named).is_dir():
            raise UserError(f"spec.code.path: there is no folder {named}; is it in the image, or in spec.mounts?")
        folder = Path(named) if named else self.path / PROJECT
        return folder.resolve() if folder.is_dir() else None

    def import_paths(self, libraries: Sequence[str]) -> list[str]:
        """What goes before the image's packages. A library that was not frozen is a folder of the pod."""
        roots = []
        for index, named in enumerate(libraries):
            folder = next((self.path / LIBRARIES / str(index)).glob("*"), Path(named)).resolve()
            if not folder.is_dir():
                raise UserError(f"spec.code.libraries: there is no folder {folder}")
            roots.append(import_root(folder))
        return [str(root) for root in [*roots, *filter(Path.is_dir, [self.packages])]]


def import_root(library: Path) -> Path:
    """A library's folder is a package, or a checkout with or without `src`."""
    if (library / "__init__.py").is_file():
        return library.parent
    source = library / "src"
    return source if any(source.glob("*/__init__.py")) or any(source.glob("*.py")) else library


def search_path(first: Sequence[str], before: str | None) -> str:
    """A value for PYTHONPATH or PATH. An empty entry would mean the working folder."""
    return ":".join(dict.fromkeys(filter(None, [*first, *(before or "").split(":")])))
