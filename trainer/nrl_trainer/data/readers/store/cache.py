"""Keeps parsed rows for later attempts. A cache that is full, read-only or damaged only costs time."""

import hashlib
import json
import logging
import os
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from nrl_api import __version__
from nrl_api.errors import SetupError
from nrl_trainer.data.readers.formats.data_file import DataFile
from nrl_trainer.data.readers.store import row_store
from nrl_trainer.data.readers.store.row_store import Numbered, StoredRows

log = logging.getLogger(__name__)
_FORMAT = 3  # Goes up when the same bytes give other rows, or are stored otherwise.
_SETTLED_NS = 3 * 10**9  # A file that is younger could change again without its times showing it.
_ABANDONED_SECONDS = 86400

Stamps = dict[str, tuple[int, int, int]]  # The size and the times of each file.


def key_of(*identity: object) -> str:
    return hashlib.sha256(json.dumps([_FORMAT, __version__, sys.version_info[:2], *identity]).encode()).hexdigest()


def stamps_of(parts: list[DataFile]) -> Stamps:
    stamps = {}
    for part in parts:
        with part.reading():
            status = part.file.stat()
        stamps[str(part.file)] = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return stamps


def contents(parts: list[DataFile], stamps: Stamps, cache: Path | None) -> str:
    """A digest of their bytes. It is remembered for as long as the files have the same places, sizes and times."""
    files = {part.file: part for part in parts}
    settled = all(time.time_ns() - changed > _SETTLED_NS for _, _, changed in stamps.values())
    note = cache and cache / f"{key_of(stamps)}.digest"
    digest = hashlib.sha256()
    with suppress(OSError):
        if note and len(known := note.read_bytes()) == digest.digest_size:
            return known.hex()
    for file, part in files.items():
        with part.reading(), file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    if note and settled:
        with suppress(OSError), _written(note) as out:
            out.write(digest.digest())
    return digest.hexdigest()


def rows(key: str, files: Callable[[], Iterable[tuple[str, Numbered]]], cache: Path | None) -> StoredRows:
    if cache:
        path = cache / f"{key}.rows"
        with suppress(OSError), path.open("rb") as kept:
            if (whole := StoredRows.load(kept)) is not None:
                return whole
            path.unlink()
        try:
            with _written(path) as out:
                return row_store.write(files(), out)
        except OSError as error:
            log.warning("Cannot keep the rows in %s (%s), so each attempt reads them anew", cache, error.strerror)
    try:
        with tempfile.TemporaryFile() as out:
            return row_store.write(files(), out)
    except OSError as error:
        raise SetupError(
            f"cannot write the data's rows to {tempfile.gettempdir()}: {error.strerror}; make room, or set TMPDIR"
        ) from None


@contextmanager
def _written(path: Path) -> Iterator[IO[bytes]]:
    """Whole or not at all, even if several pods write it at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for left in path.parent.glob("[0-9a-f]" * 32 + ".unfinished"):
        with suppress(OSError):
            if time.time() - left.stat().st_mtime > _ABANDONED_SECONDS:
                left.unlink()
    draft = path.with_name(f"{uuid.uuid4().hex}.unfinished")
    try:
        with draft.open("x+b") as out:
            yield out
            out.flush()
            os.fsync(out.fileno())
        if not path.exists():  # On NFS, a reader would lose the file that is replaced.
            draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()
