"""Lets nrl remove or rewrite only what it wrote, in a folder that users and their programs write to as well.

Before nrl writes anything, it leaves a receipt under `.nrl/receipts/`. A file's name alone proves nothing.

- A single file is nrl's while its contents match a fingerprint on its receipt.
- A folder that other processes fill has a receipt with patterns, which no file of anyone else's matched when it was
  claimed. The files that match are nrl's.
- Once such a folder is settled, each file is known by its fingerprint, and a large one also by when it was written.

Each path has a receipt of its own, so processes that write different paths need no lock.
"""

import fnmatch
import hashlib
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pydantic import Field, ValidationError

from nrl_api.schema.base import Record
from nrl_api.storage import fs

PRIVATE = ".nrl"
TAIL_BYTES = 2**16
_DRAFT_SUFFIX = ".draft"
_ITSELF = "."  # The name under which a single file is on its own receipt.


class ForeignFileError(FileExistsError):
    """A file that nrl did not write has a name that nrl needs."""

    def __init__(self, file: Path) -> None:
        super().__init__(f"{file} was not written by nrl, or was changed since, so nrl leaves it; move it elsewhere")
        self._file = file

    def __reduce__(self) -> tuple[type["ForeignFileError"], tuple[Path]]:
        return ForeignFileError, (self._file,)


class _Receipt(Record):
    """The record of what nrl has written, or is about to write, at one path."""

    patterns: list[str] = Field(default_factory=list)
    fingerprints: dict[str, list[str]] = Field(default_factory=dict)
    modified: dict[str, int | None] = Field(default_factory=dict)
    identity: str | None = None


def fingerprint(size: int, tail: bytes) -> str:
    """Identifies contents by their size and their last bytes, so that a file of any size costs one small read."""
    return f"{size}:{hashlib.sha256(tail[-TAIL_BYTES:]).hexdigest()[:32]}"


def tail_of(file: Path, size: int) -> bytes:
    """Returns the last of the file's first `size` bytes, as many as a fingerprint needs."""
    start = max(0, size - TAIL_BYTES)
    return fs.read_range(file, start, size - start)


def fingerprint_of(file: Path) -> str | None:
    """Returns the fingerprint of what is there now, or None if nothing is. A link or a folder matches no receipt."""
    if fs.on_disk(file) and (file.is_symlink() or file.is_dir()):
        return "not a file"
    size = fs.size(file)
    return None if size is None else fingerprint(size, tail_of(file, size))


class OwnedFiles:
    """The files below `root` that nrl wrote. The root may be on a disk or in an object store."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def write(self, file: Path, data: bytes) -> None:
        """Creates or replaces a file in one step. Raises `ForeignFileError` if someone else's is there."""
        self.announce(file, fingerprint(len(data), data))
        if not fs.on_disk(file):
            fs.replace(file, data)
            return
        temporary = self._receipt_file(file).with_suffix(_DRAFT_SUFFIX)  # Any name beside the file might be taken.
        fs.replace(temporary, data)
        fs.make_folder(file.parent)
        temporary.replace(file)

    def announce(self, file: Path, new_fingerprint: str) -> None:
        """Records a change before it is made. The old contents stay nrl's too, in case it never is."""
        current = fingerprint_of(file)
        if current and current not in self.fingerprints(file):
            raise ForeignFileError(file)
        accepted = [current, new_fingerprint] if current else [new_fingerprint]
        self._save(file, _Receipt(fingerprints={_ITSELF: accepted}))

    def confirm(self, file: Path, data: bytes) -> None:
        """Records that `write` is done. From now on the old contents are someone else's, should they come back."""
        fingerprints = {_ITSELF: [fingerprint(len(data), data)]}
        self._save(file, _Receipt(fingerprints=fingerprints, modified={_ITSELF: fs.modified(file)}))

    def is_untouched(self, file: Path) -> bool:
        """Whether a confirmed file has neither been written nor copied since."""
        return self._receipt(file).modified.get(_ITSELF, -1) == fs.modified(file)

    def fingerprints(self, file: Path) -> list[str]:
        """Returns what nrl last found in the file and what it then put there, or nothing if it never wrote it."""
        return self._receipt(file).fingerprints.get(_ITSELF, [])

    def owns(self, file: Path) -> bool:
        """Whether the file is there, and holds what nrl wrote."""
        return fingerprint_of(file) in self.fingerprints(file)

    def remove_file(self, file: Path) -> None:
        """Removes a file, unless it is not nrl's."""
        if self.owns(file):
            fs.remove(file)
        fs.remove(self._receipt_file(file))

    def claim(self, folder: Path, patterns: Iterable[str] = ("*",)) -> None:
        """Claims a folder that other code writes into. Raises `ForeignFileError` if that could overwrite a file.

        The patterns are `fnmatch`'s, for paths from the folder. What was nrl's there stays so.
        """
        patterns = list(patterns)
        receipt = self._receipt(folder)
        if fs.on_disk(folder) and folder.is_file():
            raise ForeignFileError(folder)
        names = _matching(fs.sizes(folder), patterns)
        if foreign := set(names).difference(self._owned_names(folder, names, receipt)):
            raise ForeignFileError(folder / min(foreign))
        self._save(folder, receipt.model_copy(update={"patterns": sorted({*receipt.patterns, *patterns})}))
        fs.make_folder(folder)

    def settle(self, folder: Path) -> None:
        """Ends a claim. From now on only the files that are nrl's now are so, and only while they stay unchanged."""
        current = {name: fingerprint_of(folder / name) for name in self.files(folder)}
        fingerprints = {name: [value] for name, value in current.items() if value}
        large_files = (name for name, size in fs.sizes(folder).items() if name in current and size > TAIL_BYTES)
        modified = {name: fs.modified(folder / name) for name in large_files}
        self._save(folder, _Receipt(fingerprints=fingerprints, modified=modified))

    def renew_times(self, folder: Path) -> None:
        """Records the new modification times of a settled folder that was copied."""
        receipt = self._receipt(folder)
        if receipt.modified:
            modified = {name: fs.modified(folder / name) for name in receipt.modified}
            self._save(folder, receipt.model_copy(update={"modified": modified}))

    def identify(self, folder: Path, identity: str) -> None:
        """Ties a claim to what the folder holds now, for a caller that can tell that from other contents."""
        self._save(folder, self._receipt(folder).model_copy(update={"identity": identity}))

    def disown_if_replaced(self, folder: Path, identity: str) -> None:
        """Ends a claim that was tied to other contents. A receipt outlives a folder that is removed by hand."""
        if self._receipt(folder).identity not in (None, identity):
            fs.remove(self._receipt_file(folder))

    def files(self, folder: Path) -> list[str]:
        """Returns the paths, from a claimed folder, of nrl's files in it."""
        receipt = self._receipt(folder)
        return sorted(self._owned_names(folder, list(fs.sizes(folder)), receipt)) if receipt != _Receipt() else []

    def remove_folder(self, folder: Path) -> None:
        """Removes nrl's files from a claimed folder, and the folder itself if that leaves it empty."""
        names = self.files(folder)
        fs.remove_files(folder, names)
        if fs.on_disk(folder) and self._receipt_file(folder).exists():
            parents = {parent for name in names for parent in Path(name).parents} | {Path()}
            for parent in sorted(parents, reverse=True):
                with suppress(OSError):  # It holds someone else's files.
                    (folder / parent).rmdir()
        fs.remove(self._receipt_file(folder))

    def adopt_file(self, file: Path) -> None:
        """Takes a file as it is now for nrl's. The caller must have other evidence that nrl wrote it."""
        if current := fingerprint_of(file):
            self._save(file, _Receipt(fingerprints={_ITSELF: [current]}))

    def adopt_folder(self, folder: Path, patterns: Iterable[str]) -> None:
        """Takes the files that match for nrl's. The caller must have other evidence that nrl wrote them."""
        self._save(folder, _Receipt(patterns=list(patterns)))

    def clear_interrupted_writes(self, pattern: str = "*") -> None:
        """Removes what killed processes left in `.nrl/` while they wrote files whose names match the glob pattern.

        No process may be writing such a file now.
        """
        private = self.root / PRIVATE
        if fs.on_disk(private):
            fs.clear_temporary_files(private, pattern)
            fs.clear_temporary_files(private, f"receipts/**/{pattern}")
            for draft in private.glob(f"receipts/**/{pattern}{_DRAFT_SUFFIX}"):
                draft.unlink(missing_ok=True)

    @staticmethod
    def _owned_names(folder: Path, names: list[str], receipt: _Receipt) -> set[str]:
        claimed = set(_matching(names, receipt.patterns))
        rewritten = {name for name, time in receipt.modified.items() if fs.modified(folder / name) != time}
        settled = set(names).intersection(receipt.fingerprints) - claimed - rewritten
        return claimed | {name for name in settled if fingerprint_of(folder / name) in receipt.fingerprints[name]}

    def _receipt_file(self, path: Path) -> Path:
        return self.root / PRIVATE / "receipts" / f"{path.relative_to(self.root)}.json"

    def _receipt(self, path: Path) -> _Receipt:
        """Reads the path's receipt. One that is missing or damaged covers nothing."""
        try:
            return _Receipt.model_validate_json(fs.read(self._receipt_file(path)))
        except (FileNotFoundError, NotADirectoryError, ValidationError):
            return _Receipt()

    def _save(self, path: Path, receipt: _Receipt) -> None:
        fs.replace(self._receipt_file(path), receipt.model_dump_json(exclude_defaults=True).encode())


def _matching(names: Iterable[str], patterns: list[str]) -> list[str]:
    pattern = re.compile("|".join(map(fnmatch.translate, patterns)))
    return [name for name in names if pattern.match(name)] if patterns else []
