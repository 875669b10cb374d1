"""The rules of a buffer, wherever it is kept: one writer, steps that stay as first written, and any readers."""

import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

from nrl_api.causes import Cause, RetryableError
from nrl_api.errors import UserError, one_line
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.buffers import rows
from nrl_trainer.buffers.store import BufferHeader, BufferStore, StoreDataMissing, StoreUnavailable
from nrl_trainer.experience import Group

P = ParamSpec("P")
T = TypeVar("T")

PATIENCE_SECONDS = 60.0


@dataclass(frozen=True)
class BufferWriter:
    name: str
    key: str  # The UID, or for a local run its directory.
    directory: RunDirectory


def _patient(
    method: Callable[Concatenate["ExperienceBuffer", P], T],
) -> Callable[Concatenate["ExperienceBuffer", P], T]:
    """Each try begins at the header, since a write whose answer was lost may have counted."""

    @wraps(method)
    def retrying(self: "ExperienceBuffer", /, *args: P.args, **kwargs: P.kwargs) -> T:
        deadline = time.monotonic() + PATIENCE_SECONDS
        pause = 0.1
        while True:
            try:
                return method(self, *args, **kwargs)
            except StoreUnavailable as error:
                if time.monotonic() + pause > deadline:
                    raise _given_up(error, self.where) from None
            time.sleep(pause)
            pause = min(2 * pause, 5)

    return retrying


def _given_up(error: StoreUnavailable, where: str) -> UserError:
    if isinstance(error, StoreDataMissing):
        return UserError(one_line(f"spec.buffer: {where} has lost {error}; restore it, or generate a new buffer"))
    return RetryableError(one_line(f"spec.buffer: cannot use {where} for now: {error}"), Cause.STORAGE)


class ExperienceBuffer:
    def __init__(self, store: BufferStore, writer: BufferWriter) -> None:
        self.where = store.where
        self._store = store
        self._writer = writer
        self._vocabulary: str | None = None
        self._seen: BufferHeader | None = None
        self._lap: int | None = None  # The size at which this reader began again.

    @_patient
    def check(self, vocabulary: str, *, writing: bool) -> None:
        """Changes nothing. A buffer that appears later is held to `vocabulary` too."""
        self._vocabulary = vocabulary
        header = self._header()
        if not writing:
            return
        if header:
            self._require_ours(header)
            if header.size and not self._writer.directory.record():
                # Its steps would count as written already, and be dropped.
                raise UserError(
                    f"spec.buffer: {self.where} was filled by an earlier run in {self._writer.directory.path}; "
                    "remove the buffer too, or name another"
                )
        self._store.require_writable()

    @_patient
    def exists(self) -> bool:
        return self._header() is not None

    @_patient
    def begin(self, vocabulary: str, step: int) -> None:
        """Steps after `step` that are there already stay."""
        self._vocabulary, writer = vocabulary, self._writer
        if not self._header():
            self._store.create(
                BufferHeader(
                    id=uuid.uuid4().hex,
                    vocabulary=vocabulary,
                    writer=writer.key,
                    writer_name=writer.name,
                    last_step=step,
                )
            )
        header = self._ours()
        changes = {"finished": False, "last_step": max(step, header.last_step)}
        self._store.advance(header, header.model_copy(update=changes))

    @_patient
    def put(self, step: int, groups: Sequence[Group]) -> None:
        """Steps come in rising order. The first write of one stays, since a reader may have used it."""
        header = self._ours()
        if step <= header.last_step:
            return
        if header.finished:
            raise RuntimeError(f"step {step} came after {self.where} was finished")
        new = [row for position, group in enumerate(groups, header.size) for row in rows.rows_of(group, step, position)]
        changes = {"last_step": step, "size": header.size + len(groups)}
        self._store.advance(header, header.model_copy(update=changes), new)

    @_patient
    def finish(self) -> None:
        header = self._ours()
        self._store.advance(header, header.model_copy(update={"finished": True}))

    @_patient
    def take(self, cursor: int, count: int) -> list[Group] | None:
        """None while they are not all there. Past the end of a finished buffer it begins again.

        From then on this reader keeps to that end, also if the writer goes on.
        """
        header = self._header()
        end = cursor + count
        if not header:
            return None
        if self._lap is None and end > header.size:
            if not header.finished:
                return None
            if not header.size:
                raise UserError(f"spec.buffer: the run {header.writer_name} left {self.where} empty; name another")
            self._lap = header.size
        size = self._lap or header.size
        groups: list[Group] = []
        while len(groups) < count:
            start = (cursor + len(groups)) % size
            groups += self._read(range(start, min(size, start + count - len(groups))))
        return groups

    @_patient
    def size(self) -> int | None:
        """In groups. None until the writer has finished."""
        header = self._header()
        return self._lap or (header.size if header and header.finished else None)

    @_patient
    def identity(self, cursor: int = 0) -> str | None:
        """Of the groups before `cursor`. Past the end they depend on where the end is, which a writer may move."""
        # Without asking the store, if possible: a reader must be able to save while that is away.
        enough = self._seen and (self._lap or cursor <= self._seen.size)
        if not (header := self._seen if enough else self._header()):
            return None
        size = self._lap or header.size
        return f"{header.id}, repeated after {size} groups" if cursor > size else header.id

    def _read(self, positions: range) -> list[Group]:
        found = self._store.read(positions)
        groups = []
        for position in positions:
            if position not in found:
                raise StoreDataMissing(f"the group at position {position}")
            try:
                groups.append(rows.decode(found[position]))
            except (ValueError, LookupError, TypeError):
                raise UserError(
                    f"spec.buffer: the group at position {position} of {self.where} is damaged; "
                    "restore it, or generate a new buffer"
                ) from None
        return groups

    def _header(self) -> BufferHeader | None:
        header = self._store.header()
        if self._seen and (not header or header.id != self._seen.id):
            raise UserError(f"spec.buffer: {self.where} was removed or replaced during the run; launch a new run")
        if header and self._vocabulary not in (None, header.vocabulary):
            raise UserError(
                f"spec.buffer: {self.where} holds the tokens of another tokenizer; "
                f"name a model with that of the run {header.writer_name}, or another buffer"
            )
        self._seen = header
        return header

    def _ours(self) -> BufferHeader:
        if not (header := self._header()):
            raise StoreDataMissing("its header")
        self._require_ours(header)
        return header

    def _require_ours(self, header: BufferHeader) -> None:
        if header.writer != self._writer.key:
            raise UserError(
                f"spec.buffer: {self.where} belongs to the run {header.writer_name} ({header.writer}), "
                "and has one writer; name another buffer"
            )
