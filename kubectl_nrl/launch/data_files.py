"""The files of the data sets that `launch` freezes, and their places in the archive."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from kubectl_nrl.launch.local_paths import LocalData
from kubectl_nrl.launch.project import ProjectFiles
from nrl_api.errors import UserError
from nrl_api.storage import data_paths
from nrl_api.storage.code_folder import DATA, PROJECT

_IMAGE_NAME = re.compile("|".join(map(re.escape, data_paths.IMAGE_SUFFIXES)).encode(), re.IGNORECASE)
_BINARY = re.compile(rb"[\x00-\x08]")
_PIECE = 2**20


@dataclass
class DataFiles:
    """The manifest names them, so no rule leaves them out, and links are followed."""

    files: dict[str, Path] = field(default_factory=dict)  # By their names in the archive.
    copies: dict[str, str] = field(default_factory=dict)  # Where each set is there, by its path in the manifest.

    @classmethod
    def of(cls, sets: dict[str, LocalData], project: Path) -> "DataFiles":
        """Those in the project keep their places relative to one another, and to its images."""
        found = cls()
        for number, (named, data) in enumerate(sets.items()):
            base = Path(os.path.normpath(data.base))
            top = Path(os.path.normpath(project))
            if ".." in Path(data.pattern).parts:
                raise UserError(f"{data.field}: {named} has .. after a wildcard; write the pattern without it")
            inside = base.is_relative_to(top) and base.resolve() == data.base.resolve()
            place = Path(DATA, PROJECT, base.relative_to(top)) if inside else Path(DATA, str(number), base.name)
            found.copies[named] = place.as_posix()
            found.files |= {(place / name).as_posix(): file.resolve() for name, file in data.files().items()}
        return found

    def add_images(self, project: Path) -> None:
        """Those of the project, if rows in it may name one. Reads the files, so it comes after the check of sizes."""
        top = f"{DATA}/{PROJECT}/"
        rows = (file for name, file in self.files.items() if name.startswith(top) and not data_paths.is_image(name))
        if _may_name_images(rows):
            scanned = ProjectFiles.scan(project)
            images = (file for file in scanned.files if data_paths.is_image(file.name) and file.is_file())
            self.files |= {top + file.relative_to(scanned.root).as_posix(): file.resolve() for file in images}


def _may_name_images(files: Iterable[Path]) -> bool:
    """A bare install cannot look into Parquet or every archive, so those always may."""
    for file in files:
        with file.open("rb") as stream:
            if _BINARY.search(stream.peek(1)):
                return True
            while piece := stream.read(_PIECE) + stream.readline():
                if _IMAGE_NAME.search(piece):
                    return True
    return False
