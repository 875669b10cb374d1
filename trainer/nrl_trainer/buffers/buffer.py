"""The rules of a buffer, wherever it is stored.

- A buffer has one writer, which the header names, and any number of readers.
- A step stays as it was first written, since a reader may have used it.
- Each group has a position, counted from 0 in the order of writing. A reader's cursor is such a position.
"""

import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

from nrl_api.causes import Cause, RetryableError
from nrl_api.errors import UserError, one_line
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.buffers.rows import rows_of
from nrl_trainer.buffers.serialization import decode_group
from nrl_trainer.buffers.store import BufferHeader, BufferStore, StoreDataMissing, StoreUnavailable
from nrl_trainer.experience import Group

P = ParamSpec("P")
T = TypeVar("T")

RETRY_SECONDS = 60.0  # For how long a store may be unavailable before a call fails.


@dataclass(frozen=True)
class BufferWriter:
    """The identity under which this run would write to a buffer."""

    name: str
    key: str  # The UID, or for a local run its directory.
    directory: RunDirectory


def _with_retries(
    method: Callable[Concatenate["ExperienceBuffer", P], T],
) -> Callable[Concatenate["ExperienceBuffer", P], T]:
    """Repeats a method while its store is unavailable.

    The whole method is repeated, from reading the header on, since a write whose response was lost may have counted.
    """

    @wraps(method)
    def retrying(self: "ExperienceBuffer", /, *args: P.args, **kwargs: P.kwargs) -> T:
        deadline = time.monotonic() + RETRY_SECONDS
        backoff = 0.1
        while True:
            try:
                return method(self, *args, **kwargs)
            except StoreUnavailable as error:
                if time.monotonic() + backoff > deadline:
                    raise _final_error(error, self.location) from None
            time.sleep(backoff)
            backoff = min(2 * backoff, 5)

    return retrying


def _final_error(error: StoreUnavailable, location: str) -> UserError:
    if isinstance(error, StoreDataMissing):
        return UserError(one_line(f"spec.buffer: {location} has lost {error}; restore it, or generate a new buffer"))
    return RetryableError(one_line(f"spec.buffer: cannot use {location} for now: {error}"), Cause.STORAGE)


class ExperienceBuffer:
    """One run's handle on a buffer. A writer calls `begin`, `put` and `finish`, and a reader calls `take`."""

    def __init__(self, store: BufferStore, writer: BufferWriter) -> None:
        self.location = store.location
        self._store = store
        self._writer = writer
        self._vocabulary: str | None = None
        self._last_header: BufferHeader | None = None
        self._epoch_size: int | None = None  # The size at which this reader wrapped around to the first group.

    @_with_retries
    def check(self, vocabulary: str, *, writing: bool) -> None:
        """Raises if this run cannot use the buffer, and changes nothing. One that appears later is checked too."""
        self._vocabulary = vocabulary
        header = self._read_header()
        if not writing:
            return
        if header:
            self._require_ownership(header)
            if header.size and not self._writer.directory.record():
                # This run's steps would count as written already, and be dropped.
                raise UserError(
                    f"spec.buffer: {self.location} was filled by an earlier run in {self._writer.directory.path}; "
                    "remove the buffer too, or name another"
                )
        self._store.require_writable()

    @_with_retries
    def exists(self) -> bool:
        return self._read_header() is not None

    @_with_retries
    def require_no_steps_after(self, step: int) -> None:
        """Refuses to let the writer go back to `step`, since the steps that it has given up would stay."""
        header = self._read_header()
        if header and header.size and header.last_step > step:
            raise UserError(
                f"spec.resume.rewind: {self.location} keeps the steps up to {header.last_step}, since a reader may "
                "have used them; name a new buffer to go back"
            )

    @_with_retries
    def begin(self, vocabulary: str, step: int) -> None:
        """Creates or reopens the buffer for writing after `step`. Later steps that are there already stay."""
        self._vocabulary = vocabulary
        if not self._read_header():
            self._store.create(
                BufferHeader(
                    id=uuid.uuid4().hex,
                    vocabulary=vocabulary,
                    writer=self._writer.key,
                    writer_name=self._writer.name,
                    last_step=step,
                )
            )
        header = self._read_owned_header()
        changes = {"finished": False, "last_step": max(step, header.last_step)}
        self._store.commit(header, header.model_copy(update=changes))

    @_with_retries
    def put(self, step: int, groups: Sequence[Group]) -> None:
        """Appends a step's groups. Steps come in rising order, and one that is there already is left as it is."""
        header = self._read_owned_header()
        if step <= header.last_step:
            return
        if header.finished:
            raise RuntimeError(f"step {step} came after {self.location} was finished")
        rows = [row for position, group in enumerate(groups, header.size) for row in rows_of(group, step, position)]
        changes = {"last_step": step, "size": header.size + len(groups)}
        self._store.commit(header, header.model_copy(update=changes), rows)

    @_with_retries
    def finish(self) -> None:
        """Tells readers that no more groups will come."""
        header = self._read_owned_header()
        self._store.commit(header, header.model_copy(update={"finished": True}))

    @_with_retries
    def take(self, cursor: int, count: int) -> list[Group] | None:
        """Returns `count` groups from `cursor` on, or None while they are not all there.

        Past the end of a finished buffer it wraps around. From then on this reader keeps to that end, even if the
        writer goes on.
        """
        header = self._read_header()
        if not header:
            return None
        if self._epoch_size is None and cursor + count > header.size:
            if not header.finished:
                return None
            if not header.size:
                raise UserError(f"spec.buffer: the run {header.writer_name} left {self.location} empty; name another")
            self._epoch_size = header.size
        size = self._epoch_size or header.size
        groups: list[Group] = []
        while len(groups) < count:
            start = (cursor + len(groups)) % size
            stop = min(size, start + count - len(groups))
            groups += self._read_groups(range(start, stop))
        return groups

    @_with_retries
    def size(self) -> int | None:
        """Returns the number of groups, or None until the writer has finished."""
        header = self._read_header()
        if self._epoch_size:
            return self._epoch_size
        return header.size if header and header.finished else None

    @_with_retries
    def identity(self, cursor: int = 0) -> str | None:
        """Returns a text that identifies the groups before `cursor`, or None if there is no buffer.

        Past the end, those groups depend on where the end is, which a writer may move.
        """
        # The store is not asked if that can be avoided: a reader must be able to save while it is unavailable.
        header = self._last_header
        if not header or (cursor > header.size and not self._epoch_size):
            header = self._read_header()
        if not header:
            return None
        size = self._epoch_size or header.size
        return f"{header.id}, repeated after {size} groups" if cursor > size else header.id

    def _read_groups(self, positions: range) -> list[Group]:
        encoded_groups = self._store.read(positions)
        groups = []
        for position in positions:
            if position not in encoded_groups:
                raise StoreDataMissing(f"the group at position {position}")
            try:
                groups.append(decode_group(encoded_groups[position]))
            except (ValueError, LookupError, TypeError, OverflowError):
                raise UserError(
                    f"spec.buffer: the group at position {position} of {self.location} is damaged; "
                    "restore it, or generate a new buffer"
                ) from None
        return groups

    def _read_header(self) -> BufferHeader | None:
        """Reads the header, and raises if the buffer was replaced or was written with another tokenizer."""
        header = self._store.header()
        if self._last_header and (not header or header.id != self._last_header.id):
            raise UserError(f"spec.buffer: {self.location} was removed or replaced during the run; launch a new run")
        if header and self._vocabulary not in (None, header.vocabulary):
            raise UserError(
                f"spec.buffer: {self.location} holds the tokens of another tokenizer; "
                f"name a model with that of the run {header.writer_name}, or another buffer"
            )
        self._last_header = header
        return header

    def _read_owned_header(self) -> BufferHeader:
        header = self._read_header()
        if not header:
            raise StoreDataMissing("its header")
        self._require_ownership(header)
        return header

    def _require_ownership(self, header: BufferHeader) -> None:
        if header.writer != self._writer.key:
            raise UserError(
                f"spec.buffer: {self.location} belongs to the run {header.writer_name} ({header.writer}), "
                "and has one writer; name another buffer"
            )
