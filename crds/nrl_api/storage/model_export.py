"""The folder `model` of a run directory, which holds the final weights as transformers reads them."""

import fnmatch
import glob
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nrl_api.storage import fs
from nrl_api.storage.atomic_folder import AtomicFolder, is_draft_of
from nrl_api.storage.ownership import ForeignFileError, OwnedFiles

_WEIGHT_FILES = (
    "model.safetensors",
    "model-?????-of-?????.safetensors",
    "model.safetensors.index.json",
    "adapter/adapter_model.safetensors",
)
_SAFETENSORS_DRAFTS = (".tmp??????", "adapter/.tmp??????")  # What the library leaves if it is killed.


class ModelFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._owned = OwnedFiles(path.parent)

    def require_no_foreign_files(self, small_files: list[str]) -> None:
        """Raises `ForeignFileError` if an export with those files would overwrite someone else's."""
        patterns = [*_WEIGHT_FILES, *map(glob.escape, small_files)]
        for name in sorted(fs.sizes(self.path).keys() - self._owned.files(self.path)):
            if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns):
                raise ForeignFileError(self.path / name)

    @contextmanager
    def filling(self, attempt: int, small_files: list[str], before_change: Callable[[], None]) -> Iterator[Path]:
        """Gives a folder for the weights and those files. `before_change` is called before the old model goes."""
        self.require_no_foreign_files(small_files)
        if not fs.on_disk(self.path):
            before_change()
        patterns = [*_WEIGHT_FILES, *_SAFETENSORS_DRAFTS, *map(glob.escape, small_files)]
        draft = AtomicFolder.begin(self._owned, self.path, attempt, patterns)
        try:
            yield draft.path
            before_change()
            draft.publish(self._owned.files(draft.path))
        except OSError:
            with suppress(OSError):
                draft.discard()
            raise
        self._owned.settle(self.path)  # So that a file which the user then edits is theirs.

    def clear_unfinished(self) -> None:
        for name in fs.names(self.path.parent):
            if is_draft_of(name, self.path.name):
                self._owned.remove_folder(self.path.parent / name)
