"""Files on a disk or in an object store, behind pathlib's interface. What differs between the two is all here."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from nrl_api.errors import UserError

UNFINISHED = ".partial"
_READ_BYTES = 2**24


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
    with suppress(FileNotFoundError, NotADirectoryError), as_os_errors(folder):
        return [entry.name for entry in folder.iterdir()]
    return []


def size(file: Path) -> int | None:
    with suppress(FileNotFoundError, NotADirectoryError), as_os_errors(file):
        return file.stat().st_size
    return None


def sizes(folder: Path) -> dict[str, int | None]:
    """Of all files below it, by their paths from there. An object store gives them in one request."""
    if on_disk(folder):
        files = (Path(home, name) for home, _, names in os.walk(folder) for name in names)
        return {str(file.relative_to(folder)): size(file) for file in files}
    prefix = str(folder).partition("://")[2].rstrip("/") + "/"
    with as_os_errors(folder):
        return {
            key.removeprefix(prefix): each["size"] for key, each in _store(folder).find(prefix, detail=True).items()
        }


def read(file: Path) -> bytes:
    with as_os_errors(file):
        return file.read_bytes()


def flush(path: Path) -> None:
    if on_disk(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def replace(file: Path, data: bytes) -> None:
    """A reader finds all of the old contents or all of the new."""
    if not on_disk(file):
        with as_os_errors(file):
            _store(file).pipe_file(str(file), data)
        return
    make_folder(file.parent)
    draft = file.with_name(file.name + UNFINISHED)
    try:
        draft.write_bytes(data)
        flush(draft)
    except OSError:
        draft.unlink(missing_ok=True)
        raise
    draft.replace(file)


def copy_in(source: Path, file: Path) -> None:
    """As `replace`, for a file of this machine that may be large."""
    if not on_disk(file):
        with as_os_errors(file):
            _store(file).put_file(str(source), str(file))
        return
    make_folder(file.parent)
    draft = file.with_name(file.name + UNFINISHED)
    shutil.copyfile(source, draft)
    flush(draft)
    draft.replace(file)


def append(file: Path, data: bytes) -> None:
    """In an object store this writes the object anew, with its old part copied by the server once that is large."""
    if on_disk(file):
        make_folder(file.parent)
        with file.open("ab") as stream:
            stream.write(data)
        return
    from s3fs import S3File

    # Left to commit by itself, a file that failed to open would empty the object when it is collected.
    with as_os_errors(file):
        upload = S3File(_store(file), str(file).partition("://")[2], "ab", autocommit=False)
        upload.write(data)
        upload.close()
        upload.commit()


def remove(path: Path) -> None:
    """A file, or a folder with all in it."""
    with suppress(FileNotFoundError), as_os_errors(path):
        if not on_disk(path):
            _store(path).rm(str(path), recursive=True)
        elif path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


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


def sha256(file: Path) -> str | None:
    digest = hashlib.sha256()
    try:
        with as_os_errors(file), file.open("rb") as stream:
            while data := stream.read(_READ_BYTES):
                digest.update(data)
    except FileNotFoundError:
        return None
    return digest.hexdigest()


def _store(path: Any) -> Any:
    """Its fsspec file system."""
    return path.fs
