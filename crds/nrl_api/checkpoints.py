"""A run's checkpoints: which are whole, how one comes to be, and which stay."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from nrl_api import places
from nrl_api.recovery import Best, Checkpoints
from nrl_api.stored import Manifest, require_known_format

_MANIFEST = "manifest.json"
_DAMAGED = "damaged.txt"


@dataclass(frozen=True)
class Stored:
    folder: Path
    manifest: Manifest

    @property
    def step(self) -> int:
        return self.manifest.step

    def damaged_files(self, names: Iterable[str]) -> list[str]:
        """Reads them in full. A file that cannot be read just now is an error, and no damage."""
        return [name for name in names if places.sha256(self.folder / name) != self.manifest.files[name].sha256]

    def add_metrics(self, metrics: dict[str, float]) -> None:
        manifest = self.manifest.model_copy(update={"metrics": self.manifest.metrics | metrics})
        places.replace(self.folder / _MANIFEST, json.dumps(manifest.document()).encode())

    def mark_damaged(self, reason: str) -> None:
        """Its files stay, for whoever wants to look into it."""
        places.replace(self.folder / _DAMAGED, f"{reason}\n".encode())


def read(folder: Path) -> Stored | str:
    """The checkpoint, or what is wrong with it. Checks the sizes of its files, and not their contents."""
    try:
        document = json.loads(places.read(folder / _MANIFEST))
        require_known_format(document, folder)
        manifest = Manifest.model_validate(document)
    except (FileNotFoundError, NotADirectoryError):
        return f"it has no {_MANIFEST}"
    except ValueError:
        return f"its {_MANIFEST} is not valid"
    sizes = places.sizes(folder)
    if _DAMAGED in sizes:
        return places.read(folder / _DAMAGED).decode(errors="replace").strip()
    for name, file in manifest.files.items():
        if (found := sizes.get(name)) != file.size:
            return f"{name} is missing" if found is None else f"{name} has {found} bytes instead of {file.size}"
    return Stored(folder, manifest)


class Shelf:
    """The folder `checkpoints`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def folder(self, step: int) -> Path:
        return self.path / f"step-{step}"

    def survey(self) -> dict[int, Stored | str]:
        """By step, newest first: the checkpoint, or what is wrong with it."""
        numbers = (re.fullmatch(r"step-(0|[1-9]\d*)", name) for name in places.names(self.path))
        steps = sorted((int(number[1]) for number in numbers if number), reverse=True)
        found = {step: read(self.folder(step)) for step in steps if not _unfinished(self.folder(step))}
        return {
            step: f"it holds step {each.step}" if isinstance(each, Stored) and each.step != step else each
            for step, each in found.items()
        }

    def whole(self) -> list[Stored]:
        """Newest first."""
        return [each for each in self.survey().values() if isinstance(each, Stored)]

    def draft(self, step: int, attempt: int) -> Path:
        """An empty folder to write to."""
        draft = places.draft_of(self.folder(step), attempt)
        places.remove(draft)
        places.make_folder(draft)
        return draft

    def commit(self, draft: Path, manifest: Manifest) -> None:
        places.replace(draft / _MANIFEST, json.dumps(manifest.document()).encode())
        places.publish(draft, self.folder(manifest.step))

    def prune(self, policy: Checkpoints) -> None:
        """Only whole ones count, so a damaged one never pushes out the last that is good."""
        whole = self.whole()
        favourite = best(whole, policy.best) if policy.keep_best else None
        for each in whole[policy.keep :]:
            if each is not favourite:
                self._discard(each.folder)

    def clear_unfinished(self) -> None:
        """What an attempt was writing or removing when it ended."""
        for name in places.names(self.path):
            if name.startswith("step-") and _unfinished(self.path / name):
                places.remove(self.path / name)

    @staticmethod
    def _discard(folder: Path) -> None:
        """It first stops being a checkpoint, so that a removal which is cut short does not look like damage."""
        if places.on_disk(folder):
            folder = folder.rename(folder.with_name(folder.name + places.UNFINISHED))
        else:
            with places.as_os_errors(folder):
                (folder / _MANIFEST).unlink()
        places.remove(folder)


def best(newest_first: list[Stored], by: Best | None) -> Stored | None:
    """Of equals, the newest."""
    if not by:
        return None
    measured = (each for each in newest_first if by.metric in each.manifest.metrics)
    return max(measured, key=lambda each: by.sign * each.manifest.metrics[by.metric], default=None)


def _unfinished(folder: Path) -> bool:
    """On a disk, a folder that was renamed into place and lacks its manifest is damaged instead."""
    if places.on_disk(folder):
        return folder.name.endswith(places.UNFINISHED)
    return places.size(folder / _MANIFEST) is None
