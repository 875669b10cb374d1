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
    """The folder with a run's project, data, libraries and packages in one pod."""

    path: Path

    @classmethod
    def in_pod_folder(cls, pod_folder: str | Path) -> "CodeFolder":
        """Returns the code folder within the pod's own folder."""
        return cls(Path(pod_folder, "code"))

    @property
    def packages(self) -> Path:
        """The folder of the installed `code.packages` for this version of Python."""
        return self.path / PACKAGES / sys.implementation.cache_tag

    @property
    def copies(self) -> dict[str, Path]:
        """The snapshot's copy of each local file, by the path that the manifest gives for it."""
        listed = json.loads((self.path / COPIES).read_bytes()) if (self.path / COPIES).exists() else {}
        return {manifest_path: self.path / copy for manifest_path, copy in listed.items()}

    @property
    def commit(self) -> str | None:
        """The git commit that the project is from, if it is from a repository."""
        return (self.path / COMMIT).read_text() if (self.path / COMMIT).exists() else None

    def project(self, code_path: str | None) -> Path | None:
        """Returns the project's folder, if the run has one. `code_path` is `spec.code.path`."""
        if code_path and not Path(code_path).is_dir():
            raise UserError(f"spec.code.path: there is no folder {code_path}; is it in the image, or in spec.mounts?")
        folder = Path(code_path) if code_path else self.path / PROJECT
        return folder.resolve() if folder.is_dir() else None

    def import_paths(self, libraries: Sequence[str]) -> list[str]:
        """Returns the folders to import from before the image's. A library that is not in the snapshot is the pod's."""
        roots = []
        for index, library in enumerate(libraries):
            folder = next((self.path / LIBRARIES / str(index)).glob("*"), Path(library)).resolve()
            if not folder.is_dir():
                raise UserError(f"spec.code.libraries: there is no folder {folder}")
            roots.append(import_root(folder))
        if self.packages.is_dir():
            roots.append(self.packages)
        return [str(root) for root in roots]


def import_root(library: Path) -> Path:
    """Returns the folder to import a library from. Its own folder is a package, or a checkout with or without `src`."""
    if (library / "__init__.py").is_file():
        return library.parent
    source = library / "src"
    return source if any(source.glob("*/__init__.py")) or any(source.glob("*.py")) else library


def search_path(first: Sequence[str], existing: str | None) -> str:
    """Returns a PYTHONPATH or PATH with `first` in front.

    It has no empty entry, which would mean the working folder.
    """
    return ":".join(dict.fromkeys(filter(None, [*first, *(existing or "").split(":")])))
