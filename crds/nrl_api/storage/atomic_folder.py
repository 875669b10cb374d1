"""How a folder of several files, such as a checkpoint or an exported model, comes to be.

| Storage | The files are written | And then |
|---|---|---|
| A disk | To `NAME.ATTEMPT.partial` | That folder is renamed |
| One that cannot rename a folder, such as gcsfuse | The same | The files are moved one by one |
| An object store | In place | They stay |

So a folder's name does not show that it is complete. Whoever uses a draft writes a record of that last.
"""

import glob
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nrl_api.storage import fs
from nrl_api.storage.ownership import OwnedFiles


class AtomicFolder:
    def __init__(self, owned: OwnedFiles, folder: Path, path: Path) -> None:
        """`path` is where the files are written, and `folder` where they end up."""
        self._owned = owned
        self._folder = folder
        self.path = path

    @classmethod
    def begin(cls, owned: OwnedFiles, folder: Path, attempt: int, patterns: Sequence[str]) -> "AtomicFolder":
        """Makes room for files whose names match the patterns. Raises `NotOurs` if someone else's are in the way."""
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


def is_draft_of(name: str, folder_pattern: str) -> bool:
    """Tells whether `name` is that of a draft of a folder whose name matches the regular expression."""
    return bool(re.fullmatch(rf"{folder_pattern}(\.\d+)?{re.escape(fs.PARTIAL_SUFFIX)}", name))
