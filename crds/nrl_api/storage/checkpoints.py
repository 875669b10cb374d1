"""A run's checkpoints: which are whole, how one comes to be, and which stay."""

import hashlib
import json
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nrl_api.spec.recovery import Best, Checkpoints
from nrl_api.storage import fs
from nrl_api.storage.atomic_folder import AtomicFolder, is_draft_of
from nrl_api.storage.ownership import PRIVATE, OwnedFiles
from nrl_api.storage.records import CheckpointManifest, require_known_format

METADATA = ".metadata"
CHECKSUMS = "checksums.json"
_MANIFEST = "manifest.json"
_DAMAGED = "damaged.txt"
_SET_ASIDE = _MANIFEST + fs.PARTIAL_SUFFIX  # On a disk, the manifest's name while files come or go one by one.
_STEP = r"step-(0|[1-9]\d*)"
_FILE_PATTERNS = ("__*_*.distcp", METADATA, CHECKSUMS, _MANIFEST, _MANIFEST + fs.DRAFT_SUFFIX_PATTERN)
HOLD_SECONDS = 300


class CheckpointDamaged(Exception):
    """A file of the checkpoint that is being loaded does not match its checksum."""

    def __init__(self, file_name: str) -> None:
        super().__init__(file_name)
        self.file_name = file_name


@dataclass(frozen=True)
class StoredCheckpoint:
    folder: Path
    manifest: CheckpointManifest

    @property
    def step(self) -> int:
        return self.manifest.step

    @property
    def files_to_check_first(self) -> list[str]:
        """With a checksum for each tensor, the data files are checked while they are loaded, and so are read once."""
        names = self.manifest.files.keys()
        return sorted(names & {METADATA, CHECKSUMS} if CHECKSUMS in names else names)

    def damaged_files(self, names: Iterable[str]) -> list[str]:
        """Reads them in full. A file that cannot be read just now is an error, and no damage."""
        return [name for name in names if fs.sha256(self.folder / name) != self.manifest.files[name].sha256]

    def add_metrics(self, metrics: dict[str, float]) -> None:
        manifest = self.manifest.model_copy(update={"metrics": self.manifest.metrics | metrics})
        fs.replace(self.folder / _MANIFEST, json.dumps(manifest.document()).encode())

    def mark_damaged(self, reason: str) -> None:
        """Its files stay, for whoever wants to look into it."""
        OwnedFiles(self.folder.parent.parent).claim(self.folder, [_DAMAGED])
        fs.replace(self.folder / _DAMAGED, f"{reason}\n".encode())


def read(folder: Path) -> StoredCheckpoint | str:
    """The checkpoint, or what is wrong with it. Checks the sizes of its files, and not their contents."""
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
        if (found := sizes.get(name)) != file.size:
            return f"{name} is missing" if found is None else f"{name} has {found} bytes instead of {file.size}"
    return StoredCheckpoint(folder, manifest)


def identity_of(folder: Path) -> str | None:
    """Tells a checkpoint from any other, also if its files are damaged. It is None without a valid manifest."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return _identity(CheckpointManifest.model_validate_json(fs.read(folder / _MANIFEST)))
    return None


def _identity(manifest: CheckpointManifest) -> str:
    """Only its files' checksums count, since a manifest gains metrics later."""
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
        """By step, newest first: the checkpoint, or what is wrong with it."""
        found = {step: read(self.folder(step)) for step in self._steps() if not self._is_unfinished(self.folder(step))}
        return {
            step: f"it holds step {each.step}" if isinstance(each, StoredCheckpoint) and each.step != step else each
            for step, each in found.items()
        }

    def complete(self) -> list[StoredCheckpoint]:
        """Newest first."""
        return [each for each in self.scan().values() if isinstance(each, StoredCheckpoint)]

    def begin(self, step: int, attempt: int) -> Path:
        """Returns a folder to write to, in which nrl has nothing yet."""
        self._disown_if_replaced(self.folder(step))
        return AtomicFolder.begin(self._owned, self.folder(step), attempt, _FILE_PATTERNS).path

    def commit(self, draft: Path, manifest: CheckpointManifest) -> None:
        fs.replace(draft / _MANIFEST, json.dumps(manifest.document()).encode())
        AtomicFolder(self._owned, self.folder(manifest.step), draft).publish(
            [*manifest.files, _MANIFEST], last=_MANIFEST
        )
        self._owned.identify(self.folder(manifest.step), _identity(manifest))

    def prune(self, policy: Checkpoints) -> None:
        """Only whole ones count, so a damaged one never pushes out the last that is good."""
        whole = self.complete()
        favourite = best(whole, policy.best) if policy.keep_best else None
        for stored in whole[policy.keep :]:
            if stored is not favourite and not self._is_held(stored.step):
                self._discard(stored)

    def hold(self, wanted: str, by: Best) -> int | None:
        """Keeps `prune` off a checkpoint for a while, and returns its step. `wanted` is a step, `latest` or `best`."""
        step = int(wanted) if wanted.isdecimal() else None
        if step is None:
            whole = self.complete()
            chosen = best(whole, by) if wanted == "best" else next(iter(whole), None)
            step = chosen.step if chosen else None
        if step is not None and fs.size(self.folder(step) / _MANIFEST) is not None:
            with suppress(OSError):  # A reader pod may not write. It is used only when no trainer prunes.
                fs.replace(self._holds / str(step), str(time.time() + HOLD_SECONDS).encode())
        return step

    def clear_unfinished(self) -> None:
        """Removes what an attempt was writing or removing when it ended."""
        for name in fs.names(self.path):
            if is_draft_of(name, _STEP) or (re.fullmatch(_STEP, name) and self._is_unfinished(self.path / name)):
                self._remove(self.path / name)

    def _disown_if_replaced(self, folder: Path) -> None:
        if identity := identity_of(folder):
            self._owned.disown_if_replaced(folder, identity)

    def _steps(self) -> list[int]:
        matches = (re.fullmatch(_STEP, name) for name in fs.names(self.path))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def _is_held(self, step: int) -> bool:
        with suppress(FileNotFoundError, ValueError):
            return float(fs.read(self._holds / str(step))) > time.time()
        return False

    def _is_unfinished(self, folder: Path) -> bool:
        """On a disk, a checkpoint that was complete and has lost its manifest is damaged instead."""
        if fs.size(folder / _MANIFEST) is not None:
            return False
        if not fs.on_disk(folder):
            return True
        own_files = self._owned.files(folder)
        return _SET_ASIDE in own_files or not own_files

    def _discard(self, stored: StoredCheckpoint) -> None:
        """It first stops being a checkpoint, so that a removal which is cut short does not look like damage."""
        folder = stored.folder
        self._owned.disown_if_replaced(folder, _identity(stored.manifest))
        if _MANIFEST not in self._owned.files(folder):
            return  # Someone has copied it here.
        if fs.on_disk(folder):
            (folder / _MANIFEST).replace(folder / _SET_ASIDE)
        else:
            fs.remove_files(folder, [_MANIFEST])
        self._remove(folder)
        fs.remove(self._holds / str(stored.step))

    def _remove(self, folder: Path) -> None:
        fs.remove_files(folder, set(self._owned.files(folder)) - {_SET_ASIDE})
        self._owned.remove_folder(folder)


def best(newest_first: list[StoredCheckpoint], by: Best | None) -> StoredCheckpoint | None:
    """Of equals, the newest."""
    if not by:
        return None
    measured = (each for each in newest_first if by.metric in each.manifest.metrics)
    return max(measured, key=lambda each: by.sign * each.manifest.metrics[by.metric], default=None)
