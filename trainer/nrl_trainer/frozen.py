"""Unpacks the code and the data that `launch` froze."""

import hashlib
import shutil
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

from nrl_api import places
from nrl_api.assignment import TrainingAssignment
from nrl_api.code import archive_path
from nrl_api.errors import UserError
from nrl_pod.layout import DATA, PROJECT


@dataclass(frozen=True)
class Frozen:
    project: Path | None = None
    data: Path | None = None

    @classmethod
    def of(cls, assignment: TrainingAssignment) -> "Frozen":
        code, storage = assignment.spec.code, assignment.spec.storage
        if not code or not code.snapshot or not storage or assignment.local:
            return cls()
        return cls.unpack(
            places.place(archive_path(storage.root, code.snapshot)), code.snapshot, Path(assignment.door, "code")
        )

    @classmethod
    def unpack(cls, archive: Path, digest: str, folder: Path) -> "Frozen":
        """Afresh for each attempt, since the code may have changed its own files."""
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        with tempfile.TemporaryFile(dir=folder) as copy:
            try:
                with places.as_os_errors(archive), archive.open("rb") as stream:
                    shutil.copyfileobj(stream, copy)
            except FileNotFoundError:
                raise UserError(f"spec.code.snapshot: there is no {archive}; launch the run from its folder") from None
            copy.seek(0)
            if hashlib.file_digest(copy, "sha256").hexdigest() != digest:
                raise UserError(f"spec.code.snapshot: {archive} has changed since the launch; launch again to mend it")
            copy.seek(0)
            try:
                with tarfile.open(fileobj=copy) as files:
                    files.extractall(folder, filter="data")  # Refuses whatever would reach out of the folder.
            except tarfile.TarError as error:
                raise UserError(f"spec.code.snapshot: cannot unpack {archive}: {error}") from None
        project = folder / PROJECT
        return cls(project if project.exists() else None, next(folder.glob(f"{DATA}/*"), None))
