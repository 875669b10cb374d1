"""A buffer as a folder: a header, a JSONL file for each step, and an index from positions to steps."""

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

PAGE = 1024  # Positions in a file of the index. Part of the format.
_HEADER = "buffer.json"
_STEP_START = re.compile(rb'\{"step": \d+, "position": \d+, "episode": ')
_PAGE_START = re.compile(rb"\[\d+(, \d+)*")
_UNSUPPORTED = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)


class FileStore:
    def __init__(self, folder: Path) -> None:
        self.where = str(folder)
        self._folder = folder
        self._header = folder / _HEADER

    def header(self) -> BufferHeader | None:
        with self._translated():
            try:
                return parse_header(json.loads(fs.read(self._header)), str(self._header))
            except ValueError:
                return parse_header(None, str(self._header))
            except FileNotFoundError:
                self._require_no_stranger()
        return None

    def require_writable(self) -> None:
        with self._translated():
            if fs.on_disk(self._folder):
                require_writable_folder(self._folder)
            else:
                fs.replace(probe := self._draft(), b"\n")
                fs.remove(probe)

    def create(self, header: BufferHeader) -> None:
        with self._translated():
            try:
                self._create_exclusively(_dump(header))
            except OSError as error:
                # Object stores differ in how they say that another run came first.
                if fs.size(self._header) is not None:
                    return
                if error.errno not in _UNSUPPORTED:
                    raise
                fs.replace(self._header, _dump(header))

    def advance(self, old: BufferHeader, new: BufferHeader, rows: Sequence[EpisodeRow] = ()) -> None:
        with self._translated():
            if rows:
                _require_ours(self._step(new.last_step), _STEP_START)
                _write(self._step(new.last_step), "".join(json.dumps(row) + "\n" for row in rows).encode())
                for page in _pages(range(old.size, new.size)):
                    # A crash may have left more in it than the header counts.
                    steps = self._steps_in(page, old.size - page * PAGE) if page * PAGE < old.size else []
                    steps += [new.last_step] * (min(PAGE, new.size - page * PAGE) - len(steps))
                    _require_ours(self._page(page), _PAGE_START)
                    _write(self._page(page), json.dumps(steps).encode())
            _write(self._header, _dump(new))

    def read(self, positions: range) -> dict[int, str]:
        steps: set[int] = set()
        with self._translated():
            for page in _pages(positions):
                start, stop = (min(max(at - page * PAGE, 0), PAGE) for at in (positions.start, positions.stop))
                steps.update(self._steps_in(page, stop)[start:])
            return {position: data for step in steps for position, data in self._groups_of(step).items()}

    def _create_exclusively(self, data: bytes) -> None:
        if not fs.on_disk(self._folder):
            fs.create_object(self._header, data)
            return
        fs.replace(draft := self._draft(), data)
        try:
            self._header.hardlink_to(draft)  # Unlike a rename, it replaces nothing.
        finally:
            draft.unlink()

    def _groups_of(self, step: int) -> dict[int, str]:
        with _counted(self._step(step)) as content:
            rows = map(json.loads, content.splitlines())
            return {row["position"]: row["data"] for row in rows if row["episode"] == 0}

    def _steps_in(self, page: int, count: int) -> list[int]:
        """The step of each of its first `count` positions."""
        with _counted(self._page(page)) as content:
            steps = [int(step) for step in json.loads(content)[:count]]
        if len(steps) < count:
            raise StoreDataMissing(f"the end of {self._page(page)}")
        return steps

    def _require_no_stranger(self) -> None:
        """Or a reader would wait in vain, and a writer would write among a user's files."""
        names = {name for name in fs.names(self._folder) if not name.startswith(".")} - {"lost+found"}
        if names and _HEADER not in names:
            way_out = f"did you mean {self._folder / 'buffer'}?" if "run.yaml" in names else "choose another folder"
            raise UserError(f"spec.buffer.path: {self._folder} holds files but no {_HEADER}; {way_out}")

    def _step(self, step: int) -> Path:
        return self._folder / "steps" / f"step-{step}.jsonl"

    def _page(self, page: int) -> Path:
        return self._folder / "index" / f"{page}.json"

    def _draft(self) -> Path:
        return self._folder / f".{uuid.uuid4().hex}"

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            with fs.as_os_errors(self._folder):
                yield
        except ForeignFileError as error:
            raise UserError(f"spec.buffer.path: {error}") from None
        except OSError as error:
            if is_outage(error):
                raise StoreUnavailable(str(error)) from None
            way_out = "name a folder that the run's user may use"
            if not fs.on_disk(self._folder):
                way_out = "check the bucket, and the address and the keys in the store's variables"
            raise UserError(one_line(f"spec.buffer.path: cannot use {self._folder}: {error}; {way_out}")) from None


@contextmanager
def _counted(file: Path) -> Iterator[bytes]:
    """A file that the header says is there."""
    try:
        yield fs.read(file)
    except FileNotFoundError:
        raise StoreDataMissing(str(file)) from None
    except (ValueError, LookupError, TypeError):
        raise UserError(f"spec.buffer: {file} is damaged; restore it, or generate a new buffer") from None


def _pages(positions: range) -> range:
    return range(positions.start // PAGE, (positions.stop - 1) // PAGE + 1)


def _dump(header: BufferHeader) -> bytes:
    return json.dumps(header.model_dump(), indent=2).encode() + b"\n"


def _require_ours(file: Path, start: re.Pattern[bytes]) -> None:
    """A file that a crash or a rewind has left may be overwritten. It is known by how it begins."""
    with suppress(FileNotFoundError):
        if not start.match(fs.read_range(file, 0, 100)):
            raise ForeignFileError(file)


def _write(file: Path, data: bytes) -> None:
    fs.replace(file, data)
    fs.flush(file.parent)  # So that the header does not outlast, in a power cut, what it counts.
