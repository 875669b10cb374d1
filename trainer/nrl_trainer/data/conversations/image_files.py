"""Gets the bytes of an image from its source, which a row gives as a path, as bytes or as a data: URI."""

import base64
import stat
from pathlib import Path
from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_api.storage.data_paths import is_image
from nrl_trainer.failures import is_outage

_MAX_IMAGE_BYTES = 32 * 2**20
# `bytes` comes first, since a hub's Image may also have a path that was its maker's.
_SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path", "value")
_DATA_URI = "data:"


def source_of(value: Any) -> Any:
    """Returns the source within a content part or a hub's Image, or None where that only marks the image's place."""
    while isinstance(value, dict):
        value = next((value[key] for key in _SOURCE_KEYS if value.get(key)), None)
    return value


def is_path(source: Any) -> bool:
    return isinstance(source, str) and not source.startswith(_DATA_URI) and "://" not in source


def is_surely_an_image(source: Any) -> bool:
    if is_path(source):
        return is_image(source)
    if isinstance(source, str):
        return source.startswith(f"{_DATA_URI}image/")
    return isinstance(source, bytes)


def describe(source: Any, number: int) -> str:
    """Returns how a message names the image, which is the `number`th of its row."""
    return one_line(f"the image {source}", 150) if is_path(source) else f"image {number}"


def read(source: Any, folder: Path | None) -> bytes:
    """Returns the bytes of the image's file. An error's message goes on from what `describe` gives."""
    if is_path(source):
        return _read_file(Path(source), folder)
    data = _decode_data_uri(source) if isinstance(source, str) else source
    if not isinstance(data, bytes):
        raise UserError(one_line(f"must be a path, bytes or a data: URI, but is {source!r}", 200))
    _require_size_within_limit(len(data))
    return data


def _decode_data_uri(uri: str) -> bytes:
    if not uri.startswith(_DATA_URI):
        raise UserError("is a URL, and a run fetches none; download it, and give its path")
    _, _, encoded = uri.partition(";base64,")
    try:
        return base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        raise UserError("is not valid base64") from None


def _read_file(path: Path, folder: Path | None) -> bytes:
    if not folder and not path.is_absolute():
        raise UserError("has a relative path, and this set has no folder for it to start from")
    file = folder / path if folder else path
    try:
        file_stat = file.stat()
        if not stat.S_ISREG(file_stat.st_mode):
            raise UserError("is no file")
        _require_size_within_limit(file_stat.st_size)
        return file.read_bytes()
    except OSError as error:
        message = f"cannot be read: {error.strerror}; a path starts from the folder of the row's file"
        raise UserError(message) from (error if is_outage(error) else None)
    except ValueError:
        raise UserError("is no valid path") from None


def _require_size_within_limit(size: int) -> None:
    if size > _MAX_IMAGE_BYTES:
        raise UserError(f"has more than {_MAX_IMAGE_BYTES // 2**20} MiB; scale it down")
