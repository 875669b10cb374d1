"""Packs parts of the head's code folder, and unpacks them in the worker pods."""

import shutil
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

_CHUNK_BYTES = 2**25  # To fit a small object store.


def pack(folders: Sequence[Path]) -> IO[bytes] | None:
    """Returns a temporary tar file of the folders, or None if there are none."""
    if not folders:
        return None
    file = tempfile.TemporaryFile(dir=folders[0].parent)  # noqa: SIM115 - `chunks` closes it
    with tarfile.open(fileobj=file, mode="w") as archive:
        for folder in folders:
            archive.add(folder, folder.name)
    return file


def chunks(packed: IO[bytes]) -> Iterator[bytes]:
    """Yields the archive in chunks, and then closes it."""
    with packed:
        packed.seek(0)
        yield from iter(lambda: packed.read(_CHUNK_BYTES), b"")


def unpack(archive_chunks: Iterable[bytes], folder: Path) -> None:
    """Replaces the folder's contents with those of the archive."""
    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryFile(dir=folder.parent) as file:
        file.writelines(archive_chunks)
        file.seek(0)
        with tarfile.open(fileobj=file) as archive:
            archive.extractall(folder, filter="data")
