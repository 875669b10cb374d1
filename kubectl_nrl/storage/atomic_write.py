"""Writes files and folders on this machine so that they appear complete or not at all, and never replace anything."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kubectl_nrl.output import terminal
from nrl_api.errors import UserError, one_line
from nrl_api.storage import fs


def require_absent(target: Path) -> None:
    if os.path.lexists(target):
        raise UserError(f"{target} exists; move it, or choose a new name with -o")


@contextmanager
def atomic_path(target: Path, size: int = 0) -> Iterator[Path]:
    """Yields a temporary path for a file or a folder of about `size` bytes, and renames it to `target` at the end."""
    require_absent(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(target.parent).free
    if size > free:
        raise UserError(
            f"{target} needs {terminal.size(size)}, and its disk has {terminal.size(free)} free; choose another with -o"
        )
    temporary = target.with_name(f"{target.name}.{secrets.token_hex(4)}{fs.PARTIAL_SUFFIX}")
    try:
        yield temporary
        for path in [*temporary.rglob("*"), temporary]:
            fs.flush(path)
    except BaseException:
        fs.remove(temporary)
        raise
    if os.path.lexists(target):
        raise UserError(f"{target} has appeared meanwhile, so the result stays in {temporary}")
    temporary.rename(target)


def safe_join(folder: Path, name: str) -> Path:
    """Returns `folder / name`, and refuses a name that could lead out of the folder.

    `name` comes from the storage, where a run's code and anyone with the bucket's keys can write.
    """
    if {"", ".", ".."} & set(name.split("/")) or {"\\", "\0"} & set(name):
        raise UserError(one_line(f"the storage has a file named {name!r}, which is no safe name here; remove it", 300))
    return folder / name
