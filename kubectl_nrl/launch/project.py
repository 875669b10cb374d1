"""Which files of a folder belong to the project."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

from nrl_api import text
from nrl_api.errors import UserError

MAX_FILES = 100_000
LISTING = "frozen.json"  # In a local run's `code`: the names of what was frozen there.
_NEVER = GitIgnoreSpec.from_lines([".git", ".hg", "__pycache__/", ".*_cache/", ".ipynb_checkpoints/", ".DS_Store"])
_SECRET_NAMES = GitIgnoreSpec.from_lines(
    [
        *(".env", ".env.*", "*.env", ".envrc", ".netrc", ".pypirc", ".npmrc", ".git-credentials", "*kubeconfig"),
        *(".aws/", ".ssh/", ".kube/", ".docker/", ".gnupg/", "id_rsa", "id_ecdsa", "id_ed25519", "*.p12", "*.pfx"),
    ]
)
_SECRET_TEXT = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY-----|client-key-data: *\S{40}"
    rb"|\b(hf_[A-Za-z0-9]{34}|A[KS]IA[A-Z0-9]{16}|gh[pos]_[A-Za-z0-9]{36}|sk-(proj|ant)-[-\w]{30,})\b"
)
_SCANNED_BYTES = 2**20  # Keys are in small files, and a data set may well quote one.

Rules = list[tuple[Path, GitIgnoreSpec]]  # Each with the folder that it speaks of. Later ones win.


@dataclass
class ProjectFiles:
    root: Path
    without: frozenset[Path] = frozenset()
    files: list[Path] = field(default_factory=list)  # And links that stay within the root.
    left_out: dict[Path, str] = field(default_factory=dict)  # What the user would not expect to be, and why.

    @classmethod
    def scan(cls, folder: Path, without: Iterable[Path] = ()) -> "ProjectFiles":
        project = cls(folder.resolve(), frozenset(path.resolve() for path in without))
        git = [rule for parent in _repository_above(project.root) for rule in _rules(parent, ".gitignore")]
        project._walk(project.root, git, [])
        return project

    def drop_secrets(self, worth_reading: Callable[[Path], bool]) -> None:
        """Reads the files, so it comes after the check of their sizes."""
        for file in self.files:
            small = not file.is_symlink() and file.stat().st_size <= _SCANNED_BYTES
            if small and worth_reading(file) and _SECRET_TEXT.search(file.read_bytes()):
                self.left_out[file] = "it seems to hold a key or a token"
        self.files = [file for file in self.files if file not in self.left_out]

    def _walk(self, folder: Path, git: Rules, own: Rules) -> None:
        git = [*git, *_rules(folder, ".gitignore")]
        own = [*own, *_rules(folder, ".nrlignore")]
        for path in sorted(set(folder.iterdir()) - self.without):
            is_folder = path.is_dir() and not path.is_symlink()
            if _matches([*git, *own, (self.root, _NEVER)], path, is_folder) or (is_folder and _is_generated(path)):
                continue
            if _matches([(self.root, _SECRET_NAMES)], path, is_folder):
                self.left_out[path] = "it looks like a credential"
            elif path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(self.root):
                self.left_out[path] = "it is a link out of the folder"
            elif is_folder:
                self._walk(path, git, own)
            elif path.is_symlink() or path.is_file():
                self.files.append(path)
            if len(self.files) > MAX_FILES:
                raise UserError(
                    f"{self.root} has over {MAX_FILES} files; list those that the run can do without in .nrlignore"
                )


def _repository_above(folder: Path) -> list[Path]:
    """The folders from the top of its repository down to its parent."""
    line = [folder, *folder.parents]
    top = next((at for at, each in enumerate(line) if (each / ".git").exists()), 0)
    return line[top:0:-1]


def _rules(folder: Path, name: str) -> Iterator[tuple[Path, GitIgnoreSpec]]:
    if (file := folder / name).is_file():
        try:
            yield folder, GitIgnoreSpec.from_lines(text.decode(file.read_bytes(), str(file)).split("\n"))
        except ValueError as error:
            raise UserError(f"{file}: {error}") from None


def _matches(rules: Rules, path: Path, is_folder: bool) -> bool:
    for base, patterns in reversed(rules):
        verdict = patterns.check_file(path.relative_to(base).as_posix() + "/" * is_folder).include
        if verdict is not None:
            return verdict
    return False


def _is_generated(folder: Path) -> bool:
    """A Python environment, or a run directory. A manifest may be named run.yaml too."""
    if any((folder / sign).exists() for sign in ("pyvenv.cfg", "conda-meta", "logs/attempt-1.log", f"code/{LISTING}")):
        return True
    record = folder / "run.yaml"
    return record.is_file() and record.read_bytes().startswith(b"formatVersion:")
