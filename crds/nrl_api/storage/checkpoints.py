"""A run's checkpoints in the storage: how one is committed, which are complete, and which are kept.

    path = store.begin(step, attempt)    # An empty folder. On a disk it has a temporary name.
    ...                                  # The training workers write their shards into it.
    store.commit(path, manifest)         # Writes manifest.json, and moves the folder into place.

A checkpoint exists from `CheckpointStore.commit` on, and not before: it is complete only if its `manifest.json` is
there and every file that this lists has its size.
"""

import hashlib
import json
import re
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nrl_api.errors import UserError
from nrl_api.spec.recovery import Best, Checkpoints
from nrl_api.storage import fs
from nrl_api.storage.atomic_folder import AtomicFolder, is_temporary_name
from nrl_api.storage.ownership import PRIVATE, OwnedFiles
from nrl_api.storage.records import CheckpointManifest, require_known_format

METADATA = ".metadata"
CHECKSUMS = "checksums.json"
_MANIFEST = "manifest.json"
_DAMAGED = "damaged.txt"
_PARTIAL_MANIFEST = _MANIFEST + fs.PARTIAL_SUFFIX  # Its name on a disk while files come or go one by one.
_STEP = r"step-(0|[1-9]\d*)"
_FILE_PATTERNS = ("__*_*.distcp", METADATA, CHECKSUMS, _MANIFEST, _MANIFEST + fs.TEMPORARY_SUFFIX_PATTERN)
HOLD_SECONDS = 300


class CheckpointDamaged(Exception):
    """A file of the checkpoint that is being loaded does not match its checksum."""

    def __init__(self, file_name: str) -> None:
        super().__init__(file_name)
        self.file_name = file_name


@dataclass(frozen=True)
class StoredCheckpoint:
    """A complete checkpoint in the storage."""

    folder: Path
    manifest: CheckpointManifest

    @property
    def step(self) -> int:
        return self.manifest.step

    @property
    def files_to_check_first(self) -> list[str]:
        """The files whose checksums must be verified before loading.

        With a checksum for each tensor, the data files are checked while they are loaded, and so are read once.
        """
        names = self.manifest.files.keys()
        return sorted(names & {METADATA, CHECKSUMS} if CHECKSUMS in names else names)

    def damaged_files(self, names: Iterable[str]) -> list[str]:
        """Returns the files whose checksums are wrong. One that cannot be read just now raises, and is not damaged."""
        return [name for name in names if fs.sha256(self.folder / name) != self.manifest.files[name].sha256]

    def add_metrics(self, metrics: dict[str, float]) -> None:
        """Adds metrics to the stored manifest, such as those of an evaluation that came after the save."""
        manifest = self.manifest.model_copy(update={"metrics": self.manifest.metrics | metrics})
        fs.replace(self.folder / _MANIFEST, json.dumps(manifest.document()).encode())

    def mark_damaged(self, reason: str) -> None:
        """Makes the checkpoint count as damaged. Its files stay, for whoever wants to look into it."""
        OwnedFiles(self.folder.parent.parent).claim(self.folder, [_DAMAGED, _DAMAGED + fs.TEMPORARY_SUFFIX_PATTERN])
        fs.replace(self.folder / _DAMAGED, f"{reason}\n".encode())


def read(folder: Path) -> StoredCheckpoint | str:
    """Returns the checkpoint, or what is wrong with it. It checks the sizes of the files, and not their contents."""
    try:
        document = json.loads(fs.read(folder / _MANIFEST))
        require_known_format(document, folder)
        manifest = CheckpointManifest.model_validate(document)
    except (FileNotFoundError, NotADirectoryError):
        return f"it has no {_MANIFEST}"
    except ValueError:
        return f"its {_MANIFEST} is not valid"
    sizes = fs.sizes(folder)
    if _DAMAGED in sizes:
        return fs.read(folder / _DAMAGED).decode(errors="replace").strip()
    for name, file in manifest.files.items():
        if name not in sizes:
            return f"{name} is missing"
        if sizes[name] != file.size:
            return f"{name} has {sizes[name]} bytes instead of {file.size}"
    return StoredCheckpoint(folder, manifest)


def identity_of(folder: Path) -> str | None:
    """Returns a hash that tells a checkpoint from any other, even if damaged, or None without a valid manifest."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return _identity(CheckpointManifest.model_validate_json(fs.read(folder / _MANIFEST)))
    return None


def _identity(manifest: CheckpointManifest) -> str:
    """Hashes only the files' checksums, since a manifest gains metrics later."""
    return hashlib.sha256(" ".join(sorted(file.sha256 for file in manifest.files.values())).encode()).hexdigest()


class CheckpointStore:
    """The folder `checkpoints` of a run directory. Files that others have put into it stay."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._owned = OwnedFiles(path.parent)
        self._holds = path.parent / PRIVATE / "holds"

    def folder(self, step: int) -> Path:
        return self.path / f"step-{step}"

    def scan(self) -> dict[int, StoredCheckpoint | str]:
        """Returns, by step and newest first, each checkpoint or what is wrong with it. Unfinished ones are left out."""
        by_step: dict[int, StoredCheckpoint | str] = {}
        for step in self._steps():
            if self._is_unfinished(self.folder(step)):
                continue
            checkpoint = read(self.folder(step))
            if isinstance(checkpoint, StoredCheckpoint) and checkpoint.step != step:
                checkpoint = f"it holds step {checkpoint.step}"
            by_step[step] = checkpoint
        return by_step

    def complete(self) -> list[StoredCheckpoint]:
        """Returns the complete checkpoints, newest first."""
        return [checkpoint for checkpoint in self.scan().values() if isinstance(checkpoint, StoredCheckpoint)]

    def begin(self, step: int, attempt: int) -> Path:
        """Returns an empty folder for the step's files. They are no checkpoint until `commit`."""
        self._disown_if_replaced(self.folder(step))
        return AtomicFolder.begin(self._owned, self.folder(step), attempt, _FILE_PATTERNS).path

    def commit(self, path: Path, manifest: CheckpointManifest) -> None:
        """Commits the checkpoint whose files have been written to `path`, which `begin` returned.

        The manifest appears last, so a crash at any point leaves a complete checkpoint or an unfinished one.
        """
        folder = self.folder(manifest.step)
        fs.replace(path / _MANIFEST, json.dumps(manifest.document()).encode())
        AtomicFolder(self._owned, folder, path).publish([*manifest.files, _MANIFEST], last=_MANIFEST)
        self._owned.identify(folder, _identity(manifest))

    def prune(self, policy: Checkpoints, spared_steps: Collection[int] = ()) -> None:
        """Removes old checkpoints. Only complete ones count, so a damaged one never pushes out the last good one."""
        complete = self.complete()
        best_count = (policy.best_count or 1) if policy.keep_best else 0
        best_steps = {stored.step for stored in _best_first(complete, policy.best)[:best_count]}
        for stored in complete[policy.keep :]:
            if stored.step not in (*best_steps, *spared_steps) and not self._current_holds(stored.step):
                self._discard(stored)

    def discard_after(self, step: int) -> None:
        """Removes all checkpoints of later steps, or none if one was copied here, or another run needs it."""
        later = {number: stored for number, stored in self.scan().items() if number > step}
        for number, stored in later.items():
            folder = self.folder(number)
            if holds := [name for name in self._current_holds(number) if "." in name]:  # A download has no holder.
                raise UserError(
                    f"another run or an export is about to read {folder}; go back once it has, or if it is gone, "
                    f"remove {self._holds / holds[0]}"
                )
            self._disown_if_replaced(folder)
            if isinstance(stored, StoredCheckpoint) and _MANIFEST not in self._owned.files(folder):
                raise UserError(f"{folder} was not written by nrl, and the run would resume from it; move it elsewhere")
        for number, stored in later.items():
            if isinstance(stored, StoredCheckpoint):
                self._discard(stored)
            else:
                self._remove(self.folder(number))

    def hold(self, which: str, by: Best, holder: str | None = None, seconds: float = HOLD_SECONDS) -> int | None:
        """Keeps `prune` off a checkpoint for a while, and returns its step. `which` is a step, `latest` or `best`.

        A `holder` has a hold of its own, which no other shortens, and which it may `release`.
        """
        step = int(which) if which.isdecimal() else None
        if step is None:
            complete = self.complete()
            chosen = best(complete, by) if which == "best" else next(iter(complete), None)
            step = chosen.step if chosen else None
        if step is not None and fs.size(self.folder(step) / _MANIFEST) is not None:
            with suppress(OSError):  # A reader pod may not write. It is used only when no trainer prunes.
                fs.replace(self._hold_file(step, holder), str(time.time() + seconds).encode())
        return step

    def release(self, holder: str) -> None:
        """Ends that holder's holds."""
        with suppress(OSError):  # They also end by themselves.
            fs.remove_files(self._holds, [name for name in fs.names(self._holds) if name.partition(".")[2] == holder])

    def clear_unfinished(self) -> None:
        """Removes what an attempt was writing or removing when it ended."""
        for name in fs.names(self.path):
            if is_temporary_name(name, _STEP) or (re.fullmatch(_STEP, name) and self._is_unfinished(self.path / name)):
                self._remove(self.path / name)

    def _disown_if_replaced(self, folder: Path) -> None:
        if identity := identity_of(folder):
            self._owned.disown_if_replaced(folder, identity)

    def _steps(self) -> list[int]:
        matches = (re.fullmatch(_STEP, name) for name in fs.names(self.path))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def _current_holds(self, step: int) -> list[str]:
        names = []
        for name in self._holds_of(step):
            with suppress(FileNotFoundError, ValueError):
                if float(fs.read(self._holds / name)) > time.time():
                    names.append(name)
        return names

    def _hold_file(self, step: int, holder: str | None) -> Path:
        return self._holds / (f"{step}.{holder}" if holder else str(step))

    def _holds_of(self, step: int) -> list[str]:
        return [name for name in fs.names(self._holds) if name.partition(".")[0] == str(step)]

    def _is_unfinished(self, folder: Path) -> bool:
        """Whether the folder was never committed. On a disk, one that has lost its manifest is damaged instead."""
        if fs.size(folder / _MANIFEST) is not None:
            return False
        if not fs.on_disk(folder):
            return True
        own_files = self._owned.files(folder)
        return _PARTIAL_MANIFEST in own_files or not own_files

    def _discard(self, stored: StoredCheckpoint) -> None:
        """Removes a checkpoint, its manifest first, so that a removal which is cut short does not look like damage."""
        folder = stored.folder
        self._owned.disown_if_replaced(folder, _identity(stored.manifest))
        if _MANIFEST not in self._owned.files(folder):
            return  # Someone has copied it here.
        if fs.on_disk(folder):
            (folder / _MANIFEST).replace(folder / _PARTIAL_MANIFEST)
        else:
            fs.remove_files(folder, [_MANIFEST])
        self._remove(folder)
        fs.remove_files(self._holds, self._holds_of(stored.step))

    def _remove(self, folder: Path) -> None:
        fs.remove_files(folder, set(self._owned.files(folder)) - {_PARTIAL_MANIFEST})
        self._owned.remove_folder(folder)


def best(newest_first: list[StoredCheckpoint], by: Best | None) -> StoredCheckpoint | None:
    """Returns the best checkpoint by the criterion, and of equals the newest. None if none has the metric."""
    return next(iter(_best_first(newest_first, by)), None)


def _best_first(newest_first: list[StoredCheckpoint], by: Best | None) -> list[StoredCheckpoint]:
    if not by:
        return []
    if by.metric == "step":  # A manifest has that apart from its metrics.
        return newest_first[:: by.sign]
    measured = (checkpoint for checkpoint in newest_first if by.metric in checkpoint.manifest.metrics)
    return sorted(measured, key=lambda checkpoint: -by.sign * checkpoint.manifest.metrics[by.metric])
