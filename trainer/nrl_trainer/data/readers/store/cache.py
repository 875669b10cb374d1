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
from typing import IO, NamedTuple

from nrl_api import __version__
from nrl_api.errors import SetupError
from nrl_trainer.data.readers.formats.data_file import DataFile
from nrl_trainer.data.readers.store import row_store
from nrl_trainer.data.readers.store.row_store import FileRows, StoredRows

log = logging.getLogger(__name__)
_FORMAT_VERSION = 4  # It goes up when the same bytes give other rows, or when rows are stored otherwise.
_SETTLED_NS = 3 * 10**9  # A file that is younger could change again without its times showing it.
_ABANDONED_SECONDS = 86400


class _FileStat(NamedTuple):
    size: int
    mtime_ns: int
    ctime_ns: int


FileStats = dict[str, _FileStat]  # By the path of each file.


def make_key(*identity: object) -> str:
    """Returns a cache key. It covers Python's version too, on which `marshal` depends."""
    parts = [_FORMAT_VERSION, __version__, sys.version_info[:2], *identity]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def stat_files(files: list[DataFile]) -> FileStats:
    stats = {}
    for file in files:
        with file.explain_errors():
            stat = file.path.stat()
        stats[str(file.path)] = _FileStat(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return stats


def were_modified(files: list[DataFile], earlier: FileStats) -> bool:
    """Whether the size or the time of modification of any file differs from its `earlier` one."""
    return any(
        stat.size != earlier[path].size or stat.mtime_ns != earlier[path].mtime_ns
        for path, stat in stat_files(files).items()
    )


def content_digest(files: list[DataFile], stats: FileStats, folder: Path | None) -> str:
    """Returns a digest of the files' bytes. `folder` remembers it for as long as their paths, sizes and times stay."""
    are_settled = all(time.time_ns() - stat.ctime_ns > _SETTLED_NS for stat in stats.values())
    digest_file = folder / f"{make_key(stats)}.digest" if folder else None
    digest = hashlib.sha256()
    if digest_file:
        with suppress(OSError):
            remembered = digest_file.read_bytes()
            if len(remembered) == digest.digest_size:
                return remembered.hex()

    files_by_path = {file.path: file for file in files}  # The members of an archive share one.
    for path, file in files_by_path.items():
        with file.explain_errors(), path.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    if digest_file and are_settled:
        with suppress(OSError), _write_atomically(digest_file) as out:
            out.write(digest.digest())
    return digest.hexdigest()


def load_or_parse(key: str, parse: Callable[[], Iterable[FileRows]], folder: Path | None) -> StoredRows:
    """Returns the rows that `folder` has under the key. Otherwise it parses them into `folder`, or else into TMPDIR."""
    if folder:
        path = folder / f"{key}.rows"
        with suppress(OSError), path.open("rb") as cached_file:
            rows = StoredRows.load(cached_file)
            if rows is not None:
                return rows
            path.unlink()
        try:
            with _write_atomically(path) as out:
                return row_store.write(parse(), out)
        except OSError as error:
            log.warning("Cannot keep the rows in %s (%s), so each attempt reads them anew", folder, error.strerror)
    try:
        with tempfile.TemporaryFile() as out:
            return row_store.write(parse(), out)
    except OSError as error:
        raise SetupError(
            f"cannot write the data's rows to {tempfile.gettempdir()}: {error.strerror}; make room, or set TMPDIR"
        ) from None


@contextmanager
def _write_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Gives a file that appears at `path` complete or not at all, even if several pods write it at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_files(path.parent)
    temporary_path = path.with_name(f"{uuid.uuid4().hex}.unfinished")
    try:
        with temporary_path.open("x+b") as out:
            yield out
            out.flush()
            os.fsync(out.fileno())
        if not path.exists():  # On NFS, a reader would lose the file that is replaced.
            temporary_path.replace(path)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def _remove_abandoned_files(folder: Path) -> None:
    for temporary_path in folder.glob("[0-9a-f]" * 32 + ".unfinished"):
        with suppress(OSError):
            if time.time() - temporary_path.stat().st_mtime > _ABANDONED_SECONDS:
                temporary_path.unlink()
