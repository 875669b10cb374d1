"""A log or a file of metrics: it grows at its end, and may be cut back.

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
    ending_of,
    fingerprint,
    fingerprint_of,
)
from nrl_api.storage.segments import FULL_BYTES, Segment, SegmentedFile

log = logging.getLogger(__name__)
_BLOCK_BYTES = 2**20
_SEGMENTS = ".segments"
_LISTINGS = 5  # A reader lists again when a segment has just been merged into another.


class AppendableFile:
    """It has one writer at a time, and any number of readers."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._owned = OwnedFiles(path.parent)
        self._private = path.parent / PRIVATE / path.name
        self._segments = SegmentedFile(self._private.with_name(path.name + _SEGMENTS))
        self._listed: list[Segment] = []
        self._has_segments = False  # Once it has, it always will, which saves a writer the request.

    def size(self) -> int:
        """A missing file is empty."""
        self._listed = self._list()
        return self._listed[-1].end if self._listed else 0

    def read(self, offset: int, size: int) -> bytes:
        """Gives fewer bytes only where the file ends."""
        for _ in range(_LISTINGS):
            if not self._listed or self._listed[-1].end < offset + size:
                self._listed = self._list()
            try:
                return b"".join(_part_of(segment, offset, offset + size) for segment in self._listed)
            except FileNotFoundError:
                self._listed = []
        raise ConnectionError(f"{self.path} kept changing while it was read")

    def lines(self, offset: int = 0) -> Iterator[bytes]:
        """The whole lines from `offset` on, each with its line feed. A last one that a crash cut short is left out."""
        unfinished = b""
        for block in self._blocks(offset, self.size()):
            *lines, unfinished = (unfinished + block).split(b"\n")
            yield from (line + b"\n" for line in lines)

    def location(self) -> Path:
        """The file on a disk that holds its bytes."""
        return self._private if self._private.is_file() else self.path

    def has_copy(self) -> bool:
        """Whether its bytes are in `.nrl/`, and not in the file itself."""
        return self._list()[0].file != self.path

    def drop_copy(self) -> None:
        """From now on the file itself is read."""
        self._segments.clear()
        if fs.on_disk(self.path):
            fs.remove(self._private)
        self._listed = []
        self._has_segments = False

    def take(self) -> None:
        """Comes before a writer reads. Afterwards all that it reads was written by nrl."""
        if not fs.on_disk(self.path):
            self._begin_segments()
        elif self._segments.in_order():
            self._join_segments()
        elif self.location() == self.path and fingerprint_of(self.path) and not self._owned.owns(self.path):
            self._give_way()

    def append(self, data: bytes) -> None:
        self.take()
        if not fs.on_disk(self.path):
            self._segments.append(data)
            self._has_segments = True
            return
        file = self.location()
        size = fs.size(file) or 0
        if file == self.path:
            self._owned.announce(file, fingerprint(size + len(data), (ending_of(file, size) if size else b"") + data))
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
        self.take()
        if size >= self.size():
            return
        if not fs.on_disk(self.path):
            self._segments.truncate(size)
        elif self.location() == self._private:
            os.truncate(self._private, size)
        elif size:
            self._owned.announce(self.path, fingerprint(size, ending_of(self.path, size)))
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
                self._copy_to_own_name(scratch)

    def _copy_to_own_name(self, scratch: Path | None) -> None:
        """Raises `ForeignFileError` if someone else's file is there."""
        size = self.size()
        start = max(0, size - TAIL_BYTES)
        wanted = fingerprint(size, self.read(start, size - start))
        if fingerprint_of(self.path) != wanted:
            self._owned.announce(self.path, wanted)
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
            self._copy_to_own_name(scratch)
        if self._private.is_file() or not self._owned.owns(self.path):
            self._copy_to(self._private, self.size(), scratch)
        self._segments.clear()
        self._listed = []

    def _list(self) -> list[Segment]:
        if segments := self._segments.in_order():
            return segments
        file = self.location() if fs.on_disk(self.path) else self.path
        return [Segment(file, 0, fs.size(file) or 0)]

    def _blocks(self, start: int, end: int) -> Iterator[bytes]:
        for offset in range(start, end, _BLOCK_BYTES):
            yield self.read(offset, min(_BLOCK_BYTES, end - offset))

    def _begin_segments(self) -> None:
        """From the object itself, if nrl wrote that. The first segment comes last, since it makes the others count."""
        self._has_segments = self._has_segments or bool(self._segments.in_order())
        if self._has_segments or (size := fs.size(self.path)) is None:
            return
        kept = size if self._owned.owns(self.path) else 0
        for start in reversed(range(0, kept or 1, FULL_BYTES)):
            self._segments.put(start, fs.read_range(self.path, start, min(FULL_BYTES, kept - start)))

    def _give_way(self) -> None:
        """Leaves the file to whoever else writes to it, and goes on in a copy of nrl's part, if that is still there."""
        size = self.size() if self.path.is_file() else -1
        sizes = {int(known.partition(":")[0]): known for known in self._owned.fingerprints(self.path)}
        intact = [n for n, known in sizes.items() if n <= size and fingerprint(n, ending_of(self.path, n)) == known]
        fs.make_folder(self._private.parent)
        self._copy_to(self._private, max(intact, default=0), self._private.parent)
        self._listed = []
        log.warning("%s holds what nrl did not write, so nrl leaves it and writes to %s", self.path, self._private)


def sizes_as_read(folder: Path, sizes: dict[str, int]) -> dict[str, int]:
    """From the sizes of the files below a folder to those that `AppendableFile` reads, without nrl's private files."""
    shown = {name: size for name, size in sizes.items() if PRIVATE not in name.split("/")}
    private = {name.split("/")[1] for name in sizes if name.startswith(f"{PRIVATE}/")}
    for name in private:
        if name in shown or name.endswith(_SEGMENTS):
            shown[name.removesuffix(_SEGMENTS)] = AppendableFile(folder / name.removesuffix(_SEGMENTS)).size()
    return shown


def _part_of(segment: Segment, start: int, end: int) -> bytes:
    start = max(start, segment.start)
    end = min(end, segment.end)
    return fs.read_range(segment.file, start - segment.start, end - start) if start < end else b""
