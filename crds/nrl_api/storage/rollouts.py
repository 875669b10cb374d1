"""The layout of a run directory's `rollouts/`, whose Parquet files have a row for each completion.

The files are numbered in the order of their rows. Only the newest grows, by being replaced in one step, so a reader
finds each row once at any moment.
"""

import re
from pathlib import Path
from typing import Literal, NamedTuple

from nrl_api.storage import fs

Split = Literal["train", "eval"]
FORMAT_KEY = "nrl.rollouts.formatVersion"  # In the metadata at the end of each file.
_PART = re.compile(r"part-(\d{6,})\.parquet")


class RolloutFile(NamedTuple):
    """One of the folder's files."""

    number: int
    path: Path
    size: int


def file_path(folder: Path, number: int) -> Path:
    return folder / f"part-{number:06d}.parquet"


def list_files(folder: Path) -> list[RolloutFile]:
    """Returns the folder's files, oldest first."""
    matches = ((_PART.fullmatch(name), size) for name, size in fs.sizes(folder).items())
    return sorted(RolloutFile(int(match[1]), folder / match[0], size) for match, size in matches if match)
