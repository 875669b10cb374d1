"""Reads the end of a file that may be large and still growing."""

from pathlib import Path
from typing import NamedTuple

from nrl_api.storage.appendable_file import AppendableFile


class FileTail(NamedTuple):
    """The last bytes of a file."""

    data: bytes
    is_complete: bool  # Whether they are all of it. Otherwise they may begin in the middle of a line.


def read_tail(path: Path, max_bytes: int) -> FileTail:
    file = AppendableFile(path)
    size = file.size()
    start = max(0, size - max_bytes)
    return FileTail(file.read(start, size - start), is_complete=start == 0)
