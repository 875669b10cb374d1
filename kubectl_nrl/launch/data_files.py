"""Lists the local data files that go into a snapshot, and gives each its name in the archive."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from kubectl_nrl.launch.local_paths import LocalData
from kubectl_nrl.launch.project import ProjectFiles
from nrl_api.errors import UserError
from nrl_api.storage import data_paths
from nrl_api.storage.code_folder import DATA, PROJECT

_IMAGE_NAME = re.compile("|".join(map(re.escape, data_paths.IMAGE_SUFFIXES)).encode(), re.IGNORECASE)
_BINARY = re.compile(rb"[\x00-\x08]")
_READ_BYTES = 2**20


@dataclass
class DataFiles:
    """The data files of a snapshot. The manifest names them, so no ignore rule applies, and links are followed."""

    files: dict[str, Path] = field(default_factory=dict)  # By their names in the archive.
    copies: dict[str, str] = field(default_factory=dict)  # Each set's name in the archive, by its path in the manifest.

    @classmethod
    def of(cls, sets: dict[str, LocalData], project: Path) -> "DataFiles":
        """Lists the sets' files. Those in the project keep their places relative to one another, and to its images."""
        data_files = cls()
        project = Path(os.path.normpath(project))
        for index, (manifest_path, data) in enumerate(sets.items()):
            if ".." in Path(data.pattern).parts:
                raise UserError(f"{data.field}: {manifest_path} has .. after a wildcard; write the pattern without it")
            base = Path(os.path.normpath(data.base))
            if base.is_relative_to(project) and base.resolve() == data.base.resolve():
                archive_base = Path(DATA, PROJECT, base.relative_to(project))
            else:
                archive_base = Path(DATA, str(index), base.name)
            data_files.copies[manifest_path] = archive_base.as_posix()
            for name, file in data.files().items():
                data_files.files[(archive_base / name).as_posix()] = file.resolve()
        return data_files

    def add_images(self, project: Path) -> None:
        """Adds the project's images, if its rows may name one. This reads the rows, so check their sizes first."""
        prefix = f"{DATA}/{PROJECT}/"
        row_files = [
            file for name, file in self.files.items() if name.startswith(prefix) and not data_paths.is_image(name)
        ]
        if not any(map(_may_name_images, row_files)):
            return
        project_files = ProjectFiles.scan(project)
        for file in project_files.files:
            if data_paths.is_image(file.name) and file.is_file():
                self.files[prefix + file.relative_to(project_files.root).as_posix()] = file.resolve()


def _may_name_images(file: Path) -> bool:
    with file.open("rb") as stream:
        if _BINARY.search(stream.peek(1)):
            return True  # A bare install cannot look into Parquet or every archive, so those always may.
        while lines := stream.read(_READ_BYTES) + stream.readline():
            if _IMAGE_NAME.search(lines):
                return True
    return False
