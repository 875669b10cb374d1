"""What the plugin writes on this machine appears whole or not at all, and takes the place of nothing."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kubectl_nrl.output import terminal
from nrl_api.errors import UserError, one_line
from nrl_api.storage import fs


def require_free(target: Path) -> None:
    if os.path.lexists(target):
        raise UserError(f"{target} exists; move it, or choose a new name with -o")


@contextmanager
def atomic_path(target: Path, size: int = 0) -> Iterator[Path]:
    """A path at which to make a file or a folder of about `size` bytes."""
    require_free(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    if size > (free := shutil.disk_usage(target.parent).free):
        raise UserError(
            f"{target} needs {terminal.size(size)}, and its disk has {terminal.size(free)} free; choose another with -o"
        )
    draft = target.with_name(f"{target.name}.{secrets.token_hex(4)}{fs.PARTIAL_SUFFIX}")
    try:
        yield draft
        for path in [*draft.rglob("*"), draft]:
            fs.flush(path)
    except BaseException:
        fs.remove(draft)
        raise
    if os.path.lexists(target):
        raise UserError(f"{target} has appeared meanwhile, so the result stays in {draft}")
    draft.rename(target)


def safe_join(folder: Path, name: str) -> Path:
    """`name` comes from the storage, where a run's code and anyone with the bucket's keys can write."""
    if {"", ".", ".."} & set(name.split("/")) or {"\\", "\0"} & set(name):
        raise UserError(one_line(f"the storage has a file named {name!r}, which is no safe name here; remove it", 300))
    return folder / name
