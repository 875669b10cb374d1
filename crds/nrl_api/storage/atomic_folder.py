"""Writes a folder of several files, such as a checkpoint or an exported model, as atomically as the storage allows.

| Storage | The files are written | And then |
|---|---|---|
| A disk | To `NAME.ATTEMPT.partial` | That folder is renamed |
| One that cannot rename a folder, such as gcsfuse | The same | The files are moved one by one |
| An object store | In place | They stay |

So a folder's name does not show that it is complete. The caller writes a record of that last.
"""

import glob
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nrl_api.storage import fs
from nrl_api.storage.ownership import OwnedFiles


class AtomicFolder:
    """A folder that is being written, and takes its final place in `publish`."""

    def __init__(self, owned: OwnedFiles, folder: Path, path: Path) -> None:
        """`path` is where the files are written, and `folder` where they end up."""
        self._owned = owned
        self._folder = folder
        self.path = path

    @classmethod
    def begin(cls, owned: OwnedFiles, folder: Path, attempt: int, patterns: Sequence[str]) -> "AtomicFolder":
        """Claims a place for files that match the patterns. Raises `ForeignFileError` if someone else's are there."""
        path = folder.with_name(f"{folder.name}.{attempt}{fs.PARTIAL_SUFFIX}") if fs.on_disk(folder) else folder
        owned.remove_folder(path)
        owned.claim(path, patterns)
        return cls(owned, folder, path)

    def publish(self, names: Sequence[str], last: str | None = None) -> None:
        """Puts those files in the place of what nrl has in the folder. From then on only they are nrl's there.

        While files are moved one by one, the folder has the file `last` under its name with `.partial` after it.
        """
        exact_names = [glob.escape(name) for name in names]
        if self.path == self._folder:
            self._owned.adopt_folder(self._folder, exact_names)
            return
        for path in [*self.path.rglob("*"), self.path]:
            fs.flush(path)
        self._owned.remove_folder(self._folder)
        self._owned.claim(self._folder, [*exact_names, *([last + fs.PARTIAL_SUFFIX] if last else [])])
        try:
            self.path.replace(self._folder)
        except OSError:  # The file system cannot, or someone else has files in the folder.
            self._move_files(names, last)
        fs.flush(self._folder.parent)
        self._owned.remove_folder(self.path)

    def discard(self) -> None:
        """Removes what has been written so far."""
        self._owned.remove_folder(self.path)

    def _move_files(self, names: Sequence[str], last: str | None) -> None:
        if last:
            (self.path / last).rename(self._folder / (last + fs.PARTIAL_SUFFIX))
        for name in names:
            if name != last:
                fs.make_folder((self._folder / name).parent)
                (self.path / name).rename(self._folder / name)
                with suppress(OSError):  # It is not empty yet.
                    (self.path / name).parent.rmdir()
        fs.flush(self._folder)
        if last:
            (self._folder / (last + fs.PARTIAL_SUFFIX)).rename(self._folder / last)
            fs.flush(self._folder)


def is_temporary_name(name: str, folder_pattern: str) -> bool:
    """Whether `name` is the temporary name of a folder whose final name matches the regular expression."""
    return bool(re.fullmatch(rf"{folder_pattern}(\.\d+)?{re.escape(fs.PARTIAL_SUFFIX)}", name))
