"""Keeps a growing file in an object store, where nothing can be appended to an object, as a chain of segments.

A segment is named by the offsets of its end and its start. An append writes one object, which may take in the last
few segments, and then removes those. So a byte is uploaded only a few times, and a file has at most one object for
each 8 MiB, and some 120 more. Whenever a writer dies, the segments that follow each other from offset 0 are the file.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from nrl_api.storage import fs

FULL_BYTES = 2**23  # A segment of this size is never written again.
_GROWTH = 8  # A smaller one is merged with those after it once they make it this many times as large.


@dataclass(frozen=True)
class Segment:
    """One object, which holds the file's bytes from `start` up to `end`."""

    file: Path
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class SegmentedFile:
    """The segments in `folder` whose names begin with `prefix`. They have one writer at a time."""

    folder: Path
    prefix: str = ""

    def in_order(self) -> list[Segment]:
        """Returns the segments that make up the file, without any that a dead writer left behind."""
        return _chain(self._stored())

    def append(self, data: bytes) -> None:
        """Adds to the file. It never splits `data`, so each segment holds complete appends."""
        chain = self._remove_leftovers()
        merged = _due_for_merging(chain, len(data))
        start = sum(segment.size for segment in chain[: len(chain) - len(merged)])
        merged_data = b"".join(fs.read(segment.file) for segment in merged)
        new = self.put(start, merged_data + data)
        self._remove([segment for segment in merged if segment != new])

    def truncate(self, size: int) -> None:
        """Shortens the file. An empty file keeps an empty segment, which tells it from one that was never written."""
        chain = self._remove_leftovers()
        dropped = [segment for segment in chain if segment.end > size]
        if dropped and (dropped[0].start < size or not size):
            first = dropped[0]
            self.put(first.start, fs.read_range(first.file, 0, size - first.start))
        for segment in reversed(dropped):  # One by one, so that what is left is always a beginning of the file.
            self._remove([segment])

    def clear(self) -> None:
        """Removes the file, its first segment before the others, so that a reader finds all of it or none."""
        chain = self._remove_leftovers()
        self._remove(chain[:1])
        self._remove(chain[1:])

    def put(self, start: int, data: bytes) -> Segment:
        """Writes one segment that begins at `start`."""
        end = start + len(data)
        segment = Segment(self.folder / f"{self.prefix}{end:015}-{start:015}", start, end)
        fs.replace(segment.file, data)
        return segment

    def _stored(self) -> list[Segment]:
        pattern = re.compile(re.escape(self.prefix) + r"(\d{15})-(\d{15})")
        matches = filter(None, map(pattern.fullmatch, fs.sizes(self.folder)))
        return [Segment(self.folder / match[0], int(match[2]), int(match[1])) for match in matches]

    def _remove_leftovers(self) -> list[Segment]:
        """Removes the segments that are no part of the file, and returns those that are."""
        stored = self._stored()
        chain = _chain(stored)
        self._remove([segment for segment in stored if segment not in chain])
        return chain

    def _remove(self, segments: list[Segment]) -> None:
        fs.remove_files(self.folder, [segment.file.name for segment in segments])


def _chain(stored: list[Segment]) -> list[Segment]:
    """Returns the segments that follow each other from 0.

    Of two with one start, the longer has replaced the shorter.
    """
    longest = {segment.start: segment for segment in sorted(stored, key=lambda segment: segment.end)}
    chain = []
    offset = 0
    while segment := longest.pop(offset, None):
        chain.append(segment)
        offset = segment.end
    return chain


def _due_for_merging(chain: list[Segment], added_bytes: int) -> list[Segment]:
    """Returns the last segments, which the next one is to take in."""
    total = added_bytes
    first = len(chain)
    for index in reversed(range(len(chain))):
        if chain[index].size >= FULL_BYTES:
            break
        total += chain[index].size
        if total >= min(_GROWTH * chain[index].size, FULL_BYTES):
            first = index
    return chain[first:]
