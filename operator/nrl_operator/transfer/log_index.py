"""Who wrote a line of a log, and when. Lines carry no time, so an index beside the log says when it grew."""

import re
from collections.abc import Iterator
from pathlib import Path

from nrl_api.redaction.ansi import ANSI_SEQUENCE
from nrl_api.storage import fs
from nrl_api.storage.appendable_file import AppendableFile

GRAIN_SECONDS = 5  # An entry of the index stands for all that came in this time after it.
_BLOCK_BYTES = 2**20
_PREFIX_BYTES = 256
_PREFIX = re.compile(f"(?:{ANSI_SEQUENCE})*".encode() + rb"\((?:(\w+)[^\n]{0,100}? )?pid=\d+[,)]")
# By the name of the Ray actor's class.
_ROLES = {
    b"TrainWorker": "trainer",
    b"EngineWorker": "rollout",
    b"RewardWorker": "rewards",
    b"EpisodeWorker": "episodes",
    b"AuxiliaryModelWorker": "auxiliary",
    # As in the logs that the trainer of nrl 0.1.0 writes.
    b"Rank": "trainer",
    b"Replica": "rollout",
    b"Oracle": "auxiliary",
}


def role_of(line: bytes) -> str | None:
    """Returns the role that wrote the line, by the prefix that Ray adds. None for a worker of another kind."""
    prefix = _PREFIX.match(line[:_PREFIX_BYTES])
    return _ROLES.get(prefix[1]) if prefix else "head"


def index_of(log: Path) -> Path:
    return log.with_suffix(".times")


def entry(time: float, offset: int) -> bytes:
    """Returns the line of the index which says that the log grew from `offset` on at that time."""
    return f"{time:.1f} {offset}\n".encode()


def offset_at(log: Path, size: int, time: float) -> int:
    """Returns the start of a line, before which nothing was written after `time`."""
    index = AppendableFile(index_of(log))
    entries = re.findall(rb"(?m)^(\d+\.\d) (\d+)\n", index.read(0, index.size()))
    if size and not entries and _modified(log) >= time:  # The preflight's log has no index.
        return 0
    recent_offsets = [int(offset) for seen_at, offset in entries if float(seen_at) + GRAIN_SECONDS >= time]
    if not recent_offsets:
        return size
    line_start, _ = next(lines_backwards(log, min(size, *recent_offsets)))
    return line_start


def lines_backwards(log: Path, end: int) -> Iterator[tuple[int, bytes]]:
    """Yields the offset and the beginning of each line. The first is what follows the last line feed, if anything."""
    file = AppendableFile(log)
    line_rest = b""  # The part of the current line that lies in later blocks.
    while end:
        start = max(0, end - _BLOCK_BYTES)
        block = file.read(start, end - start)
        stop = len(block)
        while (line_feed := block.rfind(b"\n", 0, stop)) >= 0:
            yield start + line_feed + 1, (block[line_feed + 1 : stop] + line_rest)[:_PREFIX_BYTES]
            stop = line_feed
            line_rest = b""
        line_rest = (block[:stop] + line_rest)[:_PREFIX_BYTES]
        end = start
    yield 0, line_rest


def _modified(log: Path) -> float:
    """Returns when the log, or a segment of it, was last written."""
    return max((file.modified for file in fs.walk(log.parent) if log.name in file.name), default=0)
