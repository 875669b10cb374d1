"""What a buffer asks of the place where it is kept."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from pydantic import BaseModel, ValidationError

from nrl_api.errors import UserError
from nrl_trainer.buffers.rows import EpisodeRow

FORMAT_VERSION = 1


class BufferHeader(BaseModel, frozen=True):
    """Only what it counts is in the buffer, so writing it is what commits a step."""

    format_version: int = FORMAT_VERSION
    id: str
    vocabulary: str
    writer: str
    writer_name: str
    last_step: int
    size: int = 0  # In groups.
    finished: bool = False


class StoreUnavailable(Exception):
    """The same may work in a moment."""


class StoreDataMissing(StoreUnavailable):
    """A network file system may show a file late. If it stays away, it is lost."""


class BufferStore(Protocol):
    @property
    def where(self) -> str:
        """For messages, so with no secret in it."""

    def header(self) -> BufferHeader | None: ...

    def require_writable(self) -> None:
        """Leaves nothing behind."""

    def create(self, header: BufferHeader) -> None:
        """Does nothing if there is one, also if that came only just now."""

    def advance(self, old: BufferHeader, new: BufferHeader, rows: Sequence[EpisodeRow] = ()) -> None:
        """Readers find all of it or none."""

    def read(self, positions: range) -> Mapping[int, str]:
        """The `data` of at least these groups, unless they are lost."""


def parse_header(fields: object, where: str) -> BufferHeader:
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"spec.buffer: {where} has format {version}, but this nrl reads up to {FORMAT_VERSION}; upgrade nrl"
        )
    try:
        return BufferHeader.model_validate(fields)
    except ValidationError:
        raise UserError(f"spec.buffer: {where} is damaged, or was not written by nrl; name another") from None


def require_writable_folder(folder: Path) -> None:
    """It need not exist yet."""
    there = next(each for each in (folder, *folder.parents) if os.path.exists(each))  # noqa: PTH110 - this never raises
    if not there.is_dir() or not os.access(there, os.W_OK | os.X_OK):
        raise UserError(f"spec.buffer.path: {there} is no folder in which the run's user may write; choose another")
