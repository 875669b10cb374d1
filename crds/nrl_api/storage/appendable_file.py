"""A file that grows at its end and may be truncated, such as a log or `metrics.jsonl`, on any storage.

| Where | Its bytes are in |
|---|---|
| A disk | The file itself. Once someone else has written to that, they are in `.nrl/NAME` beside it |
| An object store | Segments in `.nrl/NAME.segments/`. `publish` copies them into the object itself |

Segments that were copied to a disk are read there too, until a writer joins them.
Where neither `.nrl/NAME` nor a segment exists, the file itself is read. So any other file can be read this way too.
"""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from nrl_api.storage import fs
from nrl_api.storage.ownership import (
    PRIVATE,
    TAIL_BYTES,
    ForeignFileError,
    OwnedFiles,
    fingerprint,
    fingerprint_of,
    tail_of,
)
from nrl_api.storage.segments import FULL_BYTES, Segment, SegmentedFile

log = logging.getLogger(__name__)
_BLOCK_BYTES = 2**20
_SEGMENTS = ".segments"
_MAX_LISTINGS = 5  # A reader lists again when a segment has just been merged into another.


class AppendableFile:
    """A growing file with one writer at a time, and any number of readers."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._owned = OwnedFiles(path.parent)
        self._private = path.parent / PRIVATE / path.name
        self._segments = SegmentedFile(self._private.with_name(path.name + _SEGMENTS))
        self._listed: list[Segment] = []
        self._has_segments = False  # Once it has, it always will, which saves a writer the request.

    def size(self) -> int:
        """Returns the size in bytes. A missing file is empty."""
        self._listed = self._list()
        return self._listed[-1].end if self._listed else 0

    def read(self, offset: int, size: int) -> bytes:
        """Returns `size` bytes from `offset` on, or fewer only where the file ends."""
        for _ in range(_MAX_LISTINGS):
            if not self._listed or self._listed[-1].end < offset + size:
                self._listed = self._list()
            try:
                return b"".join(_read_overlap(segment, offset, offset + size) for segment in self._listed)
            except FileNotFoundError:
                self._listed = []
        raise ConnectionError(f"{self.path} kept changing while it was read")

    def lines(self, offset: int = 0) -> Iterator[bytes]:
        """Yields the complete lines from `offset` on, each with its line feed, and not one that a crash cut short."""
        unfinished = b""
        for block in self._blocks(offset, self.size()):
            *lines, unfinished = (unfinished + block).split(b"\n")
            yield from (line + b"\n" for line in lines)

    def location(self) -> Path:
        """Returns the file on a disk that holds the bytes."""
        return self._private if self._private.is_file() else self.path

    def has_copy(self) -> bool:
        """Whether its bytes are in `.nrl/`, and not in the file itself."""
        return self._list()[0].file != self.path

    def drop_copy(self) -> None:
        """Removes the copy in `.nrl/`, so that from now on the file itself is read."""
        self._segments.clear()
        if fs.on_disk(self.path):
            fs.remove(self._private)
        self._listed = []
        self._has_segments = False

    def prepare_to_write(self) -> None:
        """Makes sure that all that is read from now on was written by nrl. A writer calls it before it reads."""
        if not fs.on_disk(self.path):
            self._begin_segments()
        elif self._segments.in_order():
            self._join_segments()
        elif self.location() == self.path and fingerprint_of(self.path) and not self._owned.owns(self.path):
            self._continue_in_private_copy()

    def append(self, data: bytes) -> None:
        self.prepare_to_write()
        if not fs.on_disk(self.path):
            self._segments.append(data)
            self._has_segments = True
            return
        file = self.location()
        size = fs.size(file) or 0
        if file == self.path:
            old_tail = tail_of(file, size) if size else b""
            self._owned.announce(file, fingerprint(size + len(data), old_tail + data))
        with file.open("ab", buffering=0) as stream:
            written = 0
            try:
                while written < len(data):
                    written += stream.write(data[written:])
            except OSError:  # Half of the data would make the file match no receipt.
                if size:
                    stream.truncate(size)
                else:
                    file.unlink()
                raise

    def truncate(self, size: int) -> None:
        self.prepare_to_write()
        if size >= self.size():
            return
        if not fs.on_disk(self.path):
            self._segments.truncate(size)
        elif self.location() == self._private:
            os.truncate(self._private, size)
        elif size:
            self._owned.announce(self.path, fingerprint(size, tail_of(self.path, size)))
            os.truncate(self.path, size)
        else:
            self._owned.remove_file(self.path)
        self._listed = []

    def flush(self) -> None:
        if fs.on_disk(self.path):
            fs.flush(self.location())

    def publish(self, scratch: Path | None = None) -> None:
        """In an object store, copies the segments into one object for other tools, unless someone else's is there."""
        if not fs.on_disk(self.path) and self._segments.in_order():
            with suppress(ForeignFileError):
                self._copy_to_visible_file(scratch)

    def _copy_to_visible_file(self, scratch: Path | None) -> None:
        """Writes the segments to `path` as one file. Raises `ForeignFileError` if someone else's is there."""
        size = self.size()
        start = max(0, size - TAIL_BYTES)
        new_fingerprint = fingerprint(size, self.read(start, size - start))
        if fingerprint_of(self.path) != new_fingerprint:
            self._owned.announce(self.path, new_fingerprint)
            self._copy_to(self.path, size, scratch)

    def _copy_to(self, target: Path, size: int, scratch: Path | None) -> None:
        with tempfile.NamedTemporaryFile(dir=scratch) as copy:
            copy.writelines(self._blocks(0, size))
            copy.flush()
            fs.copy_in(Path(copy.name), target)

    def _join_segments(self) -> None:
        """Makes one file on a disk of the segments that were copied there from an object store."""
        scratch = self._private.parent
        with suppress(ForeignFileError):
            self._copy_to_visible_file(scratch)
        if self._private.is_file() or not self._owned.owns(self.path):
            self._copy_to(self._private, self.size(), scratch)
        self._segments.clear()
        self._listed = []

    def _list(self) -> list[Segment]:
        """Returns the segments that make up the file. A plain file is one segment."""
        if segments := self._segments.in_order():
            return segments
        file = self.location() if fs.on_disk(self.path) else self.path
        return [Segment(file, 0, fs.size(file) or 0)]

    def _blocks(self, start: int, end: int) -> Iterator[bytes]:
        for offset in range(start, end, _BLOCK_BYTES):
            yield self.read(offset, min(_BLOCK_BYTES, end - offset))

    def _begin_segments(self) -> None:
        """Splits an existing object into segments, if nrl wrote it.

        The first segment is written last, since it makes the others count.
        """
        self._has_segments = self._has_segments or bool(self._segments.in_order())
        if self._has_segments:
            return
        size = fs.size(self.path)
        if size is None:
            return
        kept = size if self._owned.owns(self.path) else 0
        for start in reversed(range(0, kept or 1, FULL_BYTES)):
            self._segments.put(start, fs.read_range(self.path, start, min(FULL_BYTES, kept - start)))

    def _continue_in_private_copy(self) -> None:
        """Leaves the file to whoever else writes to it, and goes on in a copy of nrl's part, if that is still there."""
        size = self.size() if self.path.is_file() else -1
        by_length = {int(recorded.partition(":")[0]): recorded for recorded in self._owned.fingerprints(self.path)}
        intact_lengths = [
            length
            for length, recorded in by_length.items()
            if length <= size and fingerprint(length, tail_of(self.path, length)) == recorded
        ]
        fs.make_folder(self._private.parent)
        self._copy_to(self._private, max(intact_lengths, default=0), self._private.parent)
        self._listed = []
        log.warning("%s holds what nrl did not write, so nrl leaves it and writes to %s", self.path, self._private)


def sizes_as_read(folder: Path, sizes: dict[str, int]) -> dict[str, int]:
    """Turns the sizes of the files below a folder into those that `AppendableFile` reads, without `.nrl/`."""
    shown = {name: size for name, size in sizes.items() if PRIVATE not in name.split("/")}
    private = {name.split("/")[1] for name in sizes if name.startswith(f"{PRIVATE}/")}
    for name in private:
        if name in shown or name.endswith(_SEGMENTS):
            shown[name.removesuffix(_SEGMENTS)] = AppendableFile(folder / name.removesuffix(_SEGMENTS)).size()
    return shown


def _read_overlap(segment: Segment, start: int, end: int) -> bytes:
    start = max(start, segment.start)
    end = min(end, segment.end)
    return fs.read_range(segment.file, start - segment.start, end - start) if start < end else b""
