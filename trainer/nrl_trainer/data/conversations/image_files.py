"""The ways in which a row gives an image, and the bytes of each."""

import base64
import stat
from pathlib import Path
from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_api.storage.data_paths import is_image
from nrl_trainer.failures import is_outage

_MOST_BYTES = 32 * 2**20
_HOLDERS = (
    "bytes",
    "image",
    "image_url",
    "url",
    "path",
    "value",
)  # A hub's Image may have a path that was its maker's.
_DATA = "data:"


def source_of(value: Any) -> Any:
    """Out of a content part or a hub's Image. None where that only marks the place."""
    while isinstance(value, dict):
        value = next((value[key] for key in _HOLDERS if value.get(key)), None)
    return value


def is_path(source: Any) -> bool:
    return isinstance(source, str) and not source.startswith(_DATA) and "://" not in source


def is_surely_an_image(source: Any) -> bool:
    if isinstance(source, str):
        return is_image(source) if is_path(source) else source.startswith(f"{_DATA}image/")
    return isinstance(source, bytes)


def name_of(source: Any, number: int) -> str:
    return one_line(f"the image {source}", 150) if is_path(source) else f"image {number}"


def read(source: Any, folder: Path | None) -> bytes:
    """An error's message goes on from the image's name."""
    if is_path(source):
        return _from_file(Path(source), folder)
    if isinstance(source, str):
        if not source.startswith(_DATA):
            raise UserError("is a URL, and a run fetches none; download it, and give its path")
        try:
            source = base64.b64decode("".join(source.partition(";base64,")[2].split()), validate=True)
        except ValueError:
            raise UserError("is not valid base64") from None
    if not isinstance(source, bytes):
        raise UserError(one_line(f"must be a path, bytes or a data: URI, but is {source!r}", 200))
    _require_size(len(source))
    return source


def _from_file(path: Path, folder: Path | None) -> bytes:
    if not folder and not path.is_absolute():
        raise UserError("has a relative path, and this set has no folder for it to start from")
    file = folder / path if folder else path
    try:
        found = file.stat()
        if not stat.S_ISREG(found.st_mode):
            raise UserError("is no file")
        _require_size(found.st_size)
        return file.read_bytes()
    except OSError as error:
        message = f"cannot be read: {error.strerror}; a path starts from the folder of the row's file"
        raise UserError(message) from (error if is_outage(error) else None)
    except ValueError:
        raise UserError("is no valid path") from None


def _require_size(size: int) -> None:
    if size > _MOST_BYTES:
        raise UserError(f"has more than {_MOST_BYTES // 2**20} MiB; scale it down")
