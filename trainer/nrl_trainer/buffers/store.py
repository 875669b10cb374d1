"""What a buffer needs of the storage that holds it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from pydantic import BaseModel, ValidationError

from nrl_api.errors import UserError
from nrl_trainer.buffers.rows import EpisodeRow

FORMAT_VERSION = 1


class BufferHeader(BaseModel, frozen=True):
    """A buffer's stored metadata. Only the groups that it counts are in the buffer, so writing it commits a step."""

    format_version: int = FORMAT_VERSION
    id: str
    vocabulary: str  # A digest of the tokenizer.
    writer: str
    writer_name: str
    last_step: int
    size: int = 0  # In groups.
    finished: bool = False


class StoreUnavailable(Exception):
    """The store failed in a way that may pass, so the same call may work in a moment."""


class StoreDataMissing(StoreUnavailable):
    """Something that the header counts is absent. A network file system may show it late, or it may be lost."""


class BufferStore(Protocol):
    """The storage of one buffer: a folder, or rows in a database."""

    @property
    def location(self) -> str:
        """Where the buffer is, for messages, and so with no secret in it."""

    def header(self) -> BufferHeader | None:
        """Returns the header, or None if there is no buffer yet."""

    def require_writable(self) -> None:
        """Raises if this run may not write here, and leaves nothing behind."""

    def create(self, header: BufferHeader) -> None:
        """Creates the buffer. It does nothing if there is one, even if another run created that only just now."""

    def commit(self, old: BufferHeader, new: BufferHeader, rows: Sequence[EpisodeRow] = ()) -> None:
        """Adds the rows and replaces the header. Readers find all of that or none."""

    def read(self, positions: range) -> Mapping[int, str]:
        """Returns the `data` of at least these groups by their positions, unless they are lost."""


def parse_header(fields: object, location: str) -> BufferHeader:
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"spec.buffer: {location} has format {version}, but this nrl reads up to {FORMAT_VERSION}; upgrade nrl"
        )
    try:
        return BufferHeader.model_validate(fields)
    except ValidationError:
        raise UserError(f"spec.buffer: {location} is damaged, or was not written by nrl; name another") from None


def require_writable_folder(folder: Path) -> None:
    """Raises unless the folder can be written to or, if it does not exist yet, created."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))  # noqa: PTH110 - never raises
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"spec.buffer.path: {nearest} is no folder in which the run's user may write; choose another")
