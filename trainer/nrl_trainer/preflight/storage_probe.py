"""Does to a storage, in a small way, all that a run will do to it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nrl_api.spec.recovery import Checkpoints
from nrl_api.storage import fs
from nrl_api.storage.appendable_file import AppendableFile
from nrl_api.storage.checkpoints import CheckpointStore
from nrl_api.storage.ownership import PRIVATE
from nrl_api.storage.records import CheckpointManifest, StoredFile

_DATA_FILE = "__0_0.distcp"
_PART_BYTES = 5 * 2**20  # The least that S3 takes.
# Of uneven sizes, as tensors are, and enough for three parts. R2 compares the sizes of all parts but the last.
_UPLOAD_WRITES = (_PART_BYTES + 1, _PART_BYTES + 1000, 1000)


class ProbeFailed(Exception):
    """The storage could not do one thing. Its cause is the `OSError`."""

    def __init__(self, action: str, error: OSError) -> None:
        super().__init__(f"it failed to {action}: {error}")
        self.error = error


def run_probe(directory: Path) -> None:
    """Raises `ProbeFailed` at the first thing that fails. It leaves nothing behind, unless it cannot delete."""
    folder = directory / PRIVATE / "preflight"
    try:
        _try_everything(folder)
    finally:
        with suppress(OSError):
            fs.remove(folder)
            if fs.on_disk(folder):
                folder.parent.rmdir()


def _try_everything(folder: Path) -> None:
    with _trying("write a file"):
        fs.make_folder(folder)
        with fs.writing(folder / "file") as stream:
            stream.write(b"old")
    with _trying("replace a file"):
        fs.replace(folder / "file", b"new")
        _require(fs.read(folder / "file") == b"new", "it gave back the old contents")
    with _trying("delete a file"):  # Before anything large is written.
        fs.remove(folder)
    with _trying("append to a log"):
        log = AppendableFile(folder / "log")
        log.append(b"1\n")
        log.append(b"2\n")
        _require(list(log.lines()) == [b"1\n", b"2\n"], "it gave back other lines")
    store = CheckpointStore(folder / "checkpoints")
    _save(store, 1, (1000,) if fs.on_disk(folder) else _UPLOAD_WRITES)
    _save(store, 2, (1000,))
    with _trying("delete a checkpoint"):
        store.prune(Checkpoints(keep=1))
        _require(not fs.sizes(store.folder(1)), "its files are still there")


def _save(store: CheckpointStore, step: int, write_sizes: tuple[int, ...]) -> None:
    with _trying("write a checkpoint's file" if len(write_sizes) == 1 else "upload a file in parts"):
        temporary = store.begin(step, attempt=0)
        with fs.writing(temporary / _DATA_FILE, _PART_BYTES) as stream:
            for size in write_sizes:
                stream.write(bytes(size))
    with _trying("commit a checkpoint"):
        written = StoredFile(size=sum(write_sizes), sha256=hashlib.sha256(bytes(sum(write_sizes))).hexdigest())
        store.commit(temporary, CheckpointManifest(step=step, cursor=0, files={_DATA_FILE: written}))
        _require(step in [stored.step for stored in store.complete()], "it does not list what was written")
    with _trying("read a part of a file"):
        _require(fs.read_range(store.folder(step) / _DATA_FILE, 1, 10) == bytes(10), "it gave back other bytes")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise OSError(problem)


@contextmanager
def _trying(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ProbeFailed(action, error) from error
