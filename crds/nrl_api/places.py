"""Files on a disk or in an object store, behind pathlib's interface. What differs between the two is all here."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

from nrl_api.errors import UserError

UNFINISHED = ".partial"


def place(location: str) -> Path:
    """A path or a URI. An object store takes its address and its keys from the environment."""
    if "://" not in location:
        return Path(location)
    try:
        from upath import UPath

        # Other processes write there too, so no listing may be remembered.
        return cast(Path, UPath(location, use_listings_cache=False))
    except ImportError:
        raise UserError(f"{location} is in an object store; install nrl again with its extra, as nrl[s3]") from None


def on_disk(path: Path) -> bool:
    return isinstance(path, Path)


@contextmanager
def as_os_errors(path: Path) -> Iterator[None]:
    """s3fs passes on botocore's own errors for an address that does not answer and for missing keys."""
    try:
        yield
    except Exception as error:
        if type(error).__module__.partition(".")[0] not in ("botocore", "aiobotocore", "aiohttp"):
            raise
        kind = PermissionError if "Credentials" in type(error).__name__ else ConnectionError
        raise kind(f"cannot use {path}: {error}") from error


def make_folder(folder: Path) -> None:
    """An object store has no folders, and we must not make a bucket."""
    if on_disk(folder):
        folder.mkdir(parents=True, exist_ok=True)


def names(folder: Path) -> list[str]:
    try:
        return [entry.name for entry in folder.iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        return []


def size(file: Path) -> int | None:
    try:
        return file.stat().st_size
    except (FileNotFoundError, NotADirectoryError):
        return None


def flush(path: Path) -> None:
    if on_disk(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def replace(file: Path, data: bytes) -> None:
    """A reader finds all of the old contents or all of the new."""
    make_folder(file.parent)
    draft = file.with_name(file.name + UNFINISHED) if on_disk(file) else file
    try:
        with as_os_errors(file):
            draft.write_bytes(data)
        flush(draft)
    except OSError:
        if on_disk(file):
            draft.unlink(missing_ok=True)
        raise
    if on_disk(file):
        draft.replace(file)


def append(file: Path, data: bytes) -> None:
    """In an object store this writes the object anew, with its old part copied by the server once that is large."""
    make_folder(file.parent)
    with as_os_errors(file), file.open("ab") as stream:
        stream.write(data)


def remove(folder: Path) -> None:
    with suppress(FileNotFoundError), as_os_errors(folder):
        if on_disk(folder):
            shutil.rmtree(folder)
        else:
            folder.fs.rm(folder.path, recursive=True)  # type: ignore[attr-defined]


def draft_of(folder: Path, writer: int) -> Path:
    """Where to fill what will become `folder`. An object store cannot rename, so there it is filled in place."""
    return folder.with_name(f"{folder.name}.{writer}{UNFINISHED}") if on_disk(folder) else folder


def publish(draft: Path, folder: Path) -> None:
    if on_disk(folder):
        for path in [*draft.rglob("*"), draft]:
            flush(path)
        remove(folder)
        draft.rename(folder)
        flush(folder.parent)
