"""The folder `model` of a run directory, which holds the final weights as transformers reads them."""

import fnmatch
import glob
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nrl_api.storage import fs
from nrl_api.storage.atomic_folder import AtomicFolder, is_temporary_name
from nrl_api.storage.ownership import ForeignFileError, OwnedFiles

_WEIGHT_FILES = (
    "model.safetensors",
    "model-?????-of-?????.safetensors",
    "model.safetensors.index.json",
    "adapter/adapter_model.safetensors",
)
_SAFETENSORS_TEMPORARIES = (".tmp??????", "adapter/.tmp??????")  # What the library leaves if it is killed.


class ModelFolder:
    """The folder of the exported model. Files that others have put into it stay."""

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
    def writing(self, attempt: int, small_files: list[str], before_change: Callable[[], None]) -> Iterator[Path]:
        """Yields a folder for the weights and those files. `before_change` is called before the old model goes."""
        self.require_no_foreign_files(small_files)
        if not fs.on_disk(self.path):
            before_change()
        patterns = [*_WEIGHT_FILES, *_SAFETENSORS_TEMPORARIES, *map(glob.escape, small_files)]
        export = AtomicFolder.begin(self._owned, self.path, attempt, patterns)
        try:
            yield export.path
            before_change()
            export.publish(self._owned.files(export.path))
        except OSError:
            with suppress(OSError):
                export.discard()
            raise
        self._owned.settle(self.path)  # So that a file which the user then edits is theirs.

    def clear_unfinished(self) -> None:
        """Removes the temporary folders of exports that were cut short."""
        for name in fs.names(self.path.parent):
            if is_temporary_name(name, self.path.name):
                self._owned.remove_folder(self.path.parent / name)
