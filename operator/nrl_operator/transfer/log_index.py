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
    b"AuxiliaryModelWorker": "auxiliary",
    # As in the logs that the trainer of nrl 0.1.0 writes.
    b"Rank": "trainer",
    b"Replica": "rollout",
    b"Oracle": "auxiliary",
}


def role_of(line: bytes) -> str | None:
    """By the prefix that Ray gives a worker's lines. None for a worker of another kind."""
    return _ROLES.get(found[1]) if (found := _PREFIX.match(line[:_PREFIX_BYTES])) else "head"


def index_of(log: Path) -> Path:
    return log.with_suffix(".times")


def entry(time: float, offset: int) -> bytes:
    return f"{time:.1f} {offset}\n".encode()


def offset_at(log: Path, size: int, time: float) -> int:
    """The start of a line, with nothing before it that came after `time`."""
    index = AppendableFile(index_of(log))
    entries = re.findall(rb"(?m)^(\d+\.\d) (\d+)\n", index.read(0, index.size()))
    if size and not entries and _modified(log) >= time:  # The preflight's log has no index.
        return 0
    recent = [int(offset) for seen, offset in entries if float(seen) + GRAIN_SECONDS >= time]
    return next(lines_backwards(log, min(size, *recent)))[0] if recent else size


def lines_backwards(log: Path, end: int) -> Iterator[tuple[int, bytes]]:
    """The offset and the beginning of each. The first is what follows the last line feed, and may be empty."""
    file = AppendableFile(log)
    later = b""
    while end:
        start = max(0, end - _BLOCK_BYTES)
        block = file.read(start, end - start)
        stop = len(block)
        while (feed := block.rfind(b"\n", 0, stop)) >= 0:
            yield start + feed + 1, (block[feed + 1 : stop] + later)[:_PREFIX_BYTES]
            stop = feed
            later = b""
        later = (block[:stop] + later)[:_PREFIX_BYTES]
        end = start
    yield 0, later


def _modified(log: Path) -> float:
    """When the log, or a segment of it, was last written."""
    return max((file.modified for file in fs.walk(log.parent) if log.name in file.name), default=0)
