"""File operations that work alike on a disk and in an object store. What differs between the two is all here."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from nrl_api.errors import UserError, either, one_line
from nrl_api.schema import object_stores

PARTIAL_SUFFIX = ".partial"
# What follows the name of a file that is being replaced on a disk.
TEMPORARY_SUFFIX_PATTERN = f".{'[0-9a-f]' * 8}{PARTIAL_SUFFIX}"
PART_BYTES = 50 * 2**20  # The size of each part of a multipart upload.
_READ_BYTES = 2**24
_PARALLEL_DELETES = 16
_CLIENT_PACKAGES = ("botocore", "aiobotocore", "aiohttp", "gcsfs", "google", "requests", "azure")
_TIME_KEYS = ("LastModified", "mtime", "last_modified")  # In the listings of s3fs, gcsfs and adlfs.


class ListedFile(NamedTuple):
    """A file that `walk` has found."""

    name: str  # Its path from the folder that was listed.
    size: int
    modified: float  # In seconds since the epoch.


def to_path(location: str) -> Path:
    """Returns the path for a location on a disk or a URI. An object store's address and keys are in the environment."""
    scheme = object_stores.scheme_of(location)
    if scheme is None:
        return Path(location)
    if scheme not in object_stores.BY_SCHEME:
        schemes = either(f"{known_scheme}://" for known_scheme in object_stores.BY_SCHEME)
        raise UserError(one_line(f"{location} is in no object store that nrl knows; use {schemes}"))
    with _requiring_client(location):
        from nrl_api.storage.store_clients import PATH_CLASSES

    return cast(Path, PATH_CLASSES[scheme](location))


def on_disk(path: Path) -> bool:
    """Whether the path is on a file system. Those in object stores only mimic `Path`, and are no instances of it."""
    return isinstance(path, Path)


@contextmanager
def as_os_errors(path: Path) -> Iterator[None]:
    """Turns the errors of the stores' clients into `OSError`s. A transient one becomes a `ConnectionError`."""
    try:
        yield
    except Exception as error:
        # adlfs wraps the failure of an upload.
        client_error = error.__cause__ if type(error) is RuntimeError and error.__cause__ else error
        if type(client_error).__module__.partition(".")[0] not in _CLIENT_PACKAGES:
            raise
        raise _os_error_for(client_error)(one_line(f"cannot use {path}: {client_error}", 500)) from error


def make_folder(folder: Path) -> None:
    """Makes a folder on a disk. An object store has no folders, and we must not make a bucket."""
    if on_disk(folder):
        folder.mkdir(parents=True, exist_ok=True)


def names(folder: Path) -> list[str]:
    """Lists a folder's files and folders. A missing folder is empty, and one that cannot be read is an error."""
    with suppress(FileNotFoundError, NotADirectoryError), as_os_errors(folder):
        if on_disk(folder):
            return [entry.name for entry in folder.iterdir()]
        prefix = _key(folder) + "/"
        keys = {key.rstrip("/") for key in _client(folder).ls(_key(folder), detail=False)}
        return sorted(key.removeprefix(prefix) for key in keys if key.startswith(prefix))
    return []


def size(file: Path) -> int | None:
    """Returns a file's size in bytes, or None if it is missing."""
    with suppress(FileNotFoundError, NotADirectoryError), as_os_errors(file):
        return file.stat().st_size if on_disk(file) else _client(file).info(_key(file))["size"] or 0
    return None


def modified(file: Path) -> int | None:
    """Returns when a file was last written, in whole seconds since the epoch, since not every storage gives more."""
    with suppress(FileNotFoundError, NotADirectoryError), as_os_errors(file):
        if on_disk(file):
            return int(file.stat().st_mtime)
        details = _client(file).info(_key(file))
        return next((int(details[name].timestamp()) for name in _TIME_KEYS if details.get(name)), None)
    return None


def walk(folder: Path) -> Iterator[ListedFile]:
    """Lists all files below a folder. An object store gives a thousand in each request."""
    if on_disk(folder):
        for parent, _, file_names in os.walk(folder, onerror=_raise_unless_gone):
            for file in (Path(parent, name) for name in file_names):
                with suppress(FileNotFoundError):
                    status = file.stat()
                    yield ListedFile(str(file.relative_to(folder)), status.st_size, status.st_mtime)
        return
    prefix = _key(folder) + "/"
    with as_os_errors(folder):
        listing = _client(folder).find(prefix, detail=True)
    for key in listing:
        if key.startswith(prefix) and not key.endswith("/") and listing[key]["type"] == "file":
            modified = next(listing[key][name] for name in _TIME_KEYS if name in listing[key])
            yield ListedFile(key.removeprefix(prefix), listing[key]["size"], modified.timestamp())


def sizes(folder: Path) -> dict[str, int]:
    """Returns the size of each file below a folder, by its path from there."""
    return {file.name: file.size for file in walk(folder)}


def read(file: Path) -> bytes:
    with as_os_errors(file):
        return file.read_bytes() if on_disk(file) else bytes(_client(file).cat_file(_key(file)))


def read_range(file: Path, offset: int, length: int) -> bytes:
    """Reads with one request. A file that is open in an object store reads ahead, and fails once the object changes."""
    if on_disk(file):
        with file.open("rb") as stream:
            stream.seek(offset)
            return stream.read(length)
    with as_os_errors(file):
        return bytes(_client(file).cat_file(_key(file), start=offset, end=offset + length)) if length else b""


def sha256(file: Path) -> str | None:
    """Returns a file's SHA-256 in hexadecimal, or None if it is missing."""
    digest = hashlib.sha256()
    try:
        with as_os_errors(file), file.open("rb") as stream:
            while data := stream.read(_READ_BYTES):
                digest.update(data)
    except FileNotFoundError:
        return None
    return digest.hexdigest()


def flush(path: Path) -> None:
    """Waits until a file or a folder on a disk is durable. An object already is."""
    if on_disk(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def writing(file: Path, part_bytes: int = PART_BYTES) -> Iterator[IO[bytes]]:
    """Opens a file for writing in place, and flushes it at the end. An object store takes it in parts."""
    if on_disk(file):
        with file.open("wb") as stream:
            yield stream
        flush(file)
        return
    with as_os_errors(file):
        upload = _client(file).open(_key(file), "wb", block_size=part_bytes)
        try:
            yield upload
            upload.close()
        except BaseException:
            with suppress(Exception):  # It must not hide the failure that came first.
                upload.discard()
            upload.closed = True  # Or its finalizer would make an object of what has been written so far.
            raise


@contextmanager
def replacing(file: Path) -> Iterator[IO[bytes]]:
    """Opens a file for writing, so that a reader finds all of the old contents or all of the new."""
    if not on_disk(file):
        with writing(file) as upload:
            yield upload
        return
    make_folder(file.parent)
    temporary = file.with_name(f"{file.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        with writing(temporary) as stream:
            yield stream
        temporary.replace(file)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise


def replace(file: Path, data: bytes) -> None:
    """Writes a file so that a reader finds all of the old contents or all of the new."""
    if not on_disk(file):
        with as_os_errors(file):
            _client(file).pipe_file(_key(file), data)
        return
    with replacing(file) as stream:
        stream.write(data)


def copy_in(source: Path, file: Path) -> None:
    """Does what `replace` does, for a file of this machine that may be large."""
    if not on_disk(file):
        with as_os_errors(file):
            _client(file).put_file(str(source), _key(file))
        return
    with source.open("rb") as original, replacing(file) as stream:
        shutil.copyfileobj(original, stream)


def clear_temporary_files(folder: Path, pattern: str) -> None:
    """Removes what killed processes left while they replaced files that match the glob pattern.

    No process may be replacing such a file now. An object store has no temporary files.
    """
    if on_disk(folder):
        for temporary in folder.glob(pattern + TEMPORARY_SUFFIX_PATTERN):
            temporary.unlink(missing_ok=True)


def create_object(file: Path, data: bytes) -> None:
    """Writes to an object store, which refuses if the object exists."""
    with as_os_errors(file):
        _client(file).pipe_file(_key(file), data, mode="create")


def append(file: Path, data: bytes) -> None:
    """Adds to a file on a disk. An object cannot grow, so `AppendableFile` is for what may be in a store."""
    assert on_disk(file), f"{file} is in an object store"
    make_folder(file.parent)
    with file.open("ab") as stream:
        stream.write(data)


def remove(path: Path) -> None:
    """Removes a file, or a folder with all in it."""
    if not on_disk(path):
        remove_files(path, sizes(path))
        if _is_object(path):
            _delete_object(path)
            if _is_object(path):
                raise _not_removed(path)
        return
    with suppress(FileNotFoundError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def remove_files(folder: Path, file_names: Iterable[str]) -> None:
    """Removes those files below a folder, and no others. It is an error if one of them is still there afterwards."""
    unwanted = set(file_names)
    if not unwanted:
        return
    if on_disk(folder):
        for name in unwanted:
            with suppress(FileNotFoundError):
                (folder / name).unlink()
        return
    # One by one: s3fs drops the errors of a bulk delete, and Google's S3 API has none.
    with ThreadPoolExecutor(_PARALLEL_DELETES) as pool:
        list(pool.map(_delete_object, [folder / name for name in sorted(unwanted)]))
    if remaining := unwanted & sizes(folder).keys():
        raise _not_removed(folder / min(remaining))


def _is_object(path: Path) -> bool:
    with suppress(FileNotFoundError), as_os_errors(path):
        return bool(_client(path).info(_key(path))["type"] == "file")
    return False


def _delete_object(file: Path) -> None:
    with suppress(FileNotFoundError), as_os_errors(file):
        _client(file).rm_file(_key(file))


def _not_removed(file: Path) -> OSError:
    return PermissionError(f"{file} is still there after its deletion, so the store does not let it be deleted")


def _os_error_for(client_error: BaseException) -> type[OSError]:
    """Returns the kind of `OSError` that says the same as a client's error."""
    status = getattr(client_error, "status_code", None) or getattr(client_error, "code", None)  # Azure's, or Google's.
    is_about_credentials = any(word in type(client_error).__name__ for word in ("Credential", "Authentication"))
    if is_about_credentials or status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return PermissionError
    if status == HTTPStatus.NOT_FOUND:
        return FileNotFoundError
    is_transient = status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
    return OSError if status in range(400, 500) and not is_transient else ConnectionError


def _raise_unless_gone(error: OSError) -> None:
    """A folder that cannot be read must not pass for an empty one."""
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error


def _key(path: Path) -> str:
    """Returns `BUCKET/KEY` for a path in an object store."""
    return str(path).partition("://")[2].rstrip("/")


def _client(path: Path) -> Any:
    """Returns the fsspec file system of a path in an object store."""
    with _requiring_client(str(path)):
        return cast(Any, path).fs


@contextmanager
def _requiring_client(location: str) -> Iterator[None]:
    try:
        yield
    except ImportError:
        extra = object_stores.store_of(location).extra
        raise UserError(
            f"{location} is in an object store; install nrl again with its extra, as nrl[{extra}]"
        ) from None


def share_new_files_with_group() -> None:
    """Lets the group write to all that this process creates, for the programs that create folders on a claim.

    The runs on a claim may have different users of one group, and whichever comes first creates the folders that they
    share, such as `runs` and `code`.
    """
    os.umask(0o002)
