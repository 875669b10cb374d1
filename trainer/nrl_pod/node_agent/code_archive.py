"""The parts of the head's code folder that go to the worker pods."""

import shutil
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

_CHUNK_BYTES = 2**25  # To fit a small object store.


def pack(folders: Sequence[Path]) -> IO[bytes] | None:
    if not folders:
        return None
    file = tempfile.TemporaryFile(dir=folders[0].parent)  # noqa: SIM115 - `chunks` closes it
    with tarfile.open(fileobj=file, mode="w") as archive:
        for folder in folders:
            archive.add(folder, folder.name)
    return file


def chunks(packed: IO[bytes]) -> Iterator[bytes]:
    with packed:
        packed.seek(0)
        yield from iter(lambda: packed.read(_CHUNK_BYTES), b"")


def unpack(pieces: Iterable[bytes], folder: Path) -> None:
    """In place of what the folder holds."""
    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryFile(dir=folder.parent) as file:
        file.writelines(pieces)
        file.seek(0)
        with tarfile.open(fileobj=file) as archive:
            archive.extractall(folder, filter="data")
