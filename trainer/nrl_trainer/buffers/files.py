"""Stores a buffer as a folder.

buffer.json          the header, which is written last and so commits a step
steps/step-N.jsonl   the rows of step N
index/K.json         page K of the index, which lists the step of each position
"""

import errno
import json
import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from nrl_api.errors import UserError, one_line
from nrl_api.storage import fs
from nrl_api.storage.ownership import ForeignFileError
from nrl_trainer.buffers.rows import EpisodeRow
from nrl_trainer.buffers.store import (
    BufferHeader,
    StoreDataMissing,
    StoreUnavailable,
    parse_header,
    require_writable_folder,
)
from nrl_trainer.failures import is_outage

PAGE_SIZE = 1024  # Positions in a file of the index. Part of the format.
_HEADER_FILE = "buffer.json"
_STEP_START = re.compile(rb'\{"step": \d+, "position": \d+, "episode": ')
_PAGE_START = re.compile(rb"\[\d+(, \d+)*")
_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)


class FileStore:
    """A `BufferStore` in a folder, on a file system or in an object store."""

    def __init__(self, folder: Path) -> None:
        self.location = str(folder)
        self._folder = folder
        self._header_file = folder / _HEADER_FILE
        self._has_committed = False

    def header(self) -> BufferHeader | None:
        with self._translating_errors():
            try:
                return parse_header(json.loads(fs.read(self._header_file)), str(self._header_file))
            except ValueError:
                return parse_header(None, str(self._header_file))
            except FileNotFoundError:
                self._require_no_foreign_files()
        return None

    def require_writable(self) -> None:
        with self._translating_errors():
            if fs.on_disk(self._folder):
                require_writable_folder(self._folder)
            else:
                probe = self._temporary_file()
                fs.replace(probe, b"\n")
                fs.remove(probe)

    def create(self, header: BufferHeader) -> None:
        with self._translating_errors():
            try:
                self._create_exclusively(_dump(header))
            except OSError as error:
                # Object stores differ in how they say that another run came first.
                if fs.size(self._header_file) is not None:
                    return
                if error.errno not in _NO_HARD_LINKS:
                    raise
                fs.replace(self._header_file, _dump(header))

    def commit(self, old: BufferHeader, new: BufferHeader, rows: Sequence[EpisodeRow] = ()) -> None:
        with self._translating_errors():
            if not self._has_committed:  # Only the one writer commits, so any temporary file is an earlier attempt's.
                for pattern in (_HEADER_FILE, "steps/step-*.jsonl", "index/*.json"):
                    fs.clear_temporary_files(self._folder, pattern)
            if rows:
                self._write_step(new.last_step, rows)
                self._extend_index(old.size, new.size, new.last_step)
            _write_durably(self._header_file, _dump(new))
        self._has_committed = True

    def read(self, positions: range) -> dict[int, str]:
        steps: set[int] = set()
        with self._translating_errors():
            for page in _pages(positions):
                page_start = page * PAGE_SIZE
                start = max(positions.start - page_start, 0)
                stop = min(positions.stop - page_start, PAGE_SIZE)
                steps.update(self._steps_in(page, stop)[start:])
            return {position: data for step in steps for position, data in self._groups_of(step).items()}

    def _write_step(self, step: int, rows: Sequence[EpisodeRow]) -> None:
        file = self._step_file(step)
        _require_not_foreign(file, _STEP_START)
        _write_durably(file, "".join(json.dumps(row) + "\n" for row in rows).encode())

    def _extend_index(self, old_size: int, new_size: int, step: int) -> None:
        for page in _pages(range(old_size, new_size)):
            page_start = page * PAGE_SIZE
            # A crash may have left more in the page than the header counts.
            steps = self._steps_in(page, old_size - page_start) if page_start < old_size else []
            page_length = min(PAGE_SIZE, new_size - page_start)
            steps += [step] * (page_length - len(steps))
            _require_not_foreign(self._page_file(page), _PAGE_START)
            _write_durably(self._page_file(page), json.dumps(steps).encode())

    def _create_exclusively(self, data: bytes) -> None:
        if not fs.on_disk(self._folder):
            fs.create_object(self._header_file, data)
            return
        temporary = self._temporary_file()
        fs.replace(temporary, data)
        try:
            self._header_file.hardlink_to(temporary)  # Unlike a rename, it replaces nothing.
        finally:
            temporary.unlink()

    def _groups_of(self, step: int) -> dict[int, str]:
        with _reading_committed(self._step_file(step)) as content:
            rows = map(json.loads, content.splitlines())
            return {row["position"]: row["data"] for row in rows if row["episode"] == 0}

    def _steps_in(self, page: int, count: int) -> list[int]:
        """Returns the step of each of the page's first `count` positions."""
        with _reading_committed(self._page_file(page)) as content:
            steps = [int(step) for step in json.loads(content)[:count]]
        if len(steps) < count:
            raise StoreDataMissing(f"the end of {self._page_file(page)}")
        return steps

    def _require_no_foreign_files(self) -> None:
        """Refuses a folder of other files, where a reader would wait in vain and a writer write among a user's."""
        names = {name for name in fs.names(self._folder) if not name.startswith(".")} - {"lost+found"}
        if names and _HEADER_FILE not in names:
            hint = f"did you mean {self._folder / 'buffer'}?" if "run.yaml" in names else "choose another folder"
            raise UserError(f"spec.buffer.path: {self._folder} holds files but no {_HEADER_FILE}; {hint}")

    def _step_file(self, step: int) -> Path:
        return self._folder / "steps" / f"step-{step}.jsonl"

    def _page_file(self, page: int) -> Path:
        return self._folder / "index" / f"{page}.json"

    def _temporary_file(self) -> Path:
        return self._folder / f".{uuid.uuid4().hex}"

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            with fs.as_os_errors(self._folder):
                yield
        except ForeignFileError as error:
            raise UserError(f"spec.buffer.path: {error}") from None
        except OSError as error:
            if is_outage(error):
                raise StoreUnavailable(str(error)) from None
            hint = "name a folder that the run's user may use"
            if not fs.on_disk(self._folder):
                hint = "check the bucket, and the address and the keys in the store's variables"
            raise UserError(one_line(f"spec.buffer.path: cannot use {self._folder}: {error}; {hint}")) from None


@contextmanager
def _reading_committed(file: Path) -> Iterator[bytes]:
    """Gives the contents of a file that the header counts. An error in parsing them means that it is damaged."""
    try:
        yield fs.read(file)
    except FileNotFoundError:
        raise StoreDataMissing(str(file)) from None
    except (ValueError, LookupError, TypeError):
        raise UserError(f"spec.buffer: {file} is damaged; restore it, or generate a new buffer") from None


def _pages(positions: range) -> range:
    """Returns the pages of the index that cover these positions."""
    return range(positions.start // PAGE_SIZE, (positions.stop - 1) // PAGE_SIZE + 1)


def _dump(header: BufferHeader) -> bytes:
    return json.dumps(header.model_dump(), indent=2).encode() + b"\n"


def _require_not_foreign(file: Path, start: re.Pattern[bytes]) -> None:
    """Refuses to overwrite a user's file. One that a crash or a rewind has left is known by how it begins."""
    with suppress(FileNotFoundError):
        if not start.match(fs.read_range(file, 0, 100)):
            raise ForeignFileError(file)


def _write_durably(file: Path, data: bytes) -> None:
    fs.replace(file, data)
    fs.flush(file.parent)  # So that the header does not outlast, in a power cut, what it counts.
