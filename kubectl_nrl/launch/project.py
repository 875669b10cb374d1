"""Lists the files of a project or a library, leaving out what is ignored, generated or secret."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

from nrl_api import text
from nrl_api.errors import UserError

MAX_FILES = 100_000
LISTING = "frozen.json"  # In a local run's `code`: the names of the files of its snapshot.
_ALWAYS_IGNORED = GitIgnoreSpec.from_lines(
    [".git", ".hg", "__pycache__/", ".*_cache/", ".ipynb_checkpoints/", ".DS_Store"]
)
_CREDENTIAL_FILES = [".env", ".env.*", "*.env", ".envrc", ".netrc", ".pypirc", ".npmrc", ".git-credentials"]
_CREDENTIAL_FOLDERS = [".aws/", ".ssh/", ".kube/", ".docker/", ".gnupg/"]
_KEY_FILES = ["*kubeconfig", "id_rsa", "id_ecdsa", "id_ed25519", "*.p12", "*.pfx"]
_SECRET_NAMES = GitIgnoreSpec.from_lines(_CREDENTIAL_FILES + _CREDENTIAL_FOLDERS + _KEY_FILES)
_SECRET_TEXT = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY-----|client-key-data: *\S{40}"
    rb"|\b(hf_[A-Za-z0-9]{34}|A[KS]IA[A-Z0-9]{16}|gh[pos]_[A-Za-z0-9]{36}|sk-(proj|ant)-[-\w]{30,})\b"
)
_MAX_SCANNED_BYTES = 2**20  # Keys are in small files, and a data set may well quote one.

IgnoreRules = list[tuple[Path, GitIgnoreSpec]]  # Patterns, each with the folder that they start from. Later ones win.


@dataclass
class ProjectFiles:
    """The files under a folder that belong in a snapshot."""

    root: Path
    excluded: frozenset[Path] = frozenset()
    files: list[Path] = field(default_factory=list)  # These include links that stay within the root.
    left_out: dict[Path, str] = field(default_factory=dict)  # What the user would expect among the files, and why not.

    @classmethod
    def scan(cls, folder: Path, excluded: Iterable[Path] = ()) -> "ProjectFiles":
        """Walks the folder under the rules of `.nrlignore` and `.gitignore`, also those above it in its repository."""
        project = cls(folder.resolve(), frozenset(path.resolve() for path in excluded))
        git_rules = []
        for parent in _parents_in_repository(project.root):
            git_rules += _read_rules(parent, ".gitignore")
        project._walk(project.root, git_rules, [])
        return project

    def drop_secrets(self, should_scan: Callable[[Path], bool]) -> None:
        """Leaves out files that seem to hold a secret. This reads the files, so check their sizes first."""
        for file in self.files:
            is_small = not file.is_symlink() and file.stat().st_size <= _MAX_SCANNED_BYTES
            if is_small and should_scan(file) and _SECRET_TEXT.search(file.read_bytes()):
                self.left_out[file] = "it seems to hold a key or a token"
        self.files = [file for file in self.files if file not in self.left_out]

    def _walk(self, folder: Path, git_rules: IgnoreRules, nrl_rules: IgnoreRules) -> None:
        git_rules = git_rules + _read_rules(folder, ".gitignore")
        nrl_rules = nrl_rules + _read_rules(folder, ".nrlignore")
        rules = [*git_rules, *nrl_rules, (self.root, _ALWAYS_IGNORED)]
        for path in sorted(set(folder.iterdir()) - self.excluded):
            is_folder = path.is_dir() and not path.is_symlink()
            if _matches(rules, path, is_folder) or (is_folder and _is_generated(path)):
                continue
            if _matches([(self.root, _SECRET_NAMES)], path, is_folder):
                self.left_out[path] = "it looks like a credential"
            elif path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(self.root):
                self.left_out[path] = "it is a link out of the folder"
            elif is_folder:
                self._walk(path, git_rules, nrl_rules)
            elif path.is_symlink() or path.is_file():
                self.files.append(path)
            if len(self.files) > MAX_FILES:
                raise UserError(
                    f"{self.root} has over {MAX_FILES} files; list those that the run can do without in .nrlignore"
                )


def _parents_in_repository(folder: Path) -> list[Path]:
    """Returns the folders from the top of its git repository down to its parent."""
    upwards = [folder, *folder.parents]
    top_index = next((index for index, path in enumerate(upwards) if (path / ".git").exists()), 0)
    return upwards[top_index:0:-1]


def _read_rules(folder: Path, name: str) -> IgnoreRules:
    file = folder / name
    if not file.is_file():
        return []
    try:
        lines = text.decode(file.read_bytes(), str(file)).split("\n")
        return [(folder, GitIgnoreSpec.from_lines(lines))]
    except ValueError as error:
        raise UserError(f"{file}: {error}") from None


def _matches(rules: IgnoreRules, path: Path, is_folder: bool) -> bool:
    suffix = "/" if is_folder else ""
    for base, patterns in reversed(rules):
        verdict = patterns.check_file(path.relative_to(base).as_posix() + suffix).include
        if verdict is not None:
            return verdict
    return False


def _is_generated(folder: Path) -> bool:
    """Whether the folder is a Python environment or a run directory."""
    markers = ("pyvenv.cfg", "conda-meta", "logs/attempt-1.log", f"code/{LISTING}")
    if any((folder / marker).exists() for marker in markers):
        return True
    record = folder / "run.yaml"  # A manifest may have this name too.
    return record.is_file() and record.read_bytes().startswith(b"formatVersion:")
