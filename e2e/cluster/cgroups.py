"""A cgroup for each node, which the node sees as its root."""

import errno
import time
from pathlib import Path

from e2e.cluster.shell import Unavailable

_ROOT = Path("/sys/fs/cgroup")
UNIFIED = (_ROOT / "cgroup.controllers").exists()
_NEEDED = ("cpu", "cpuset", "memory", "pids")


def hierarchies() -> dict[str, Path]:
    """For cgroup v1: each hierarchy's controllers, and our own cgroup in it."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {names: _ROOT / names.removeprefix("name=") / own.lstrip("/") for _, names, own in lines if names}


def create(name: str) -> list[Path]:
    try:
        return [_create_v2(name)] if UNIFIED else [_create_v1(own / name) for own in hierarchies().values()]
    except OSError as error:
        raise Unavailable(f"cannot make a cgroup for a node: {error}") from error


def _create_v1(folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    for setting in ("cpuset.cpus", "cpuset.mems"):  # They start empty, and an empty set takes no process.
        if (folder / setting).exists():
            (folder / setting).write_text((folder.parent / setting).read_text())
    return folder


def _create_v2(name: str) -> Path:
    """Below the root and not below us: a v2 cgroup that holds processes cannot hand controllers down."""
    (_ROOT / "cgroup.subtree_control").write_text(" ".join(f"+{controller}" for controller in _NEEDED))
    (_ROOT / name).mkdir(exist_ok=True)
    return _ROOT / name


def remove(folder: Path) -> None:
    """Waits for killed processes to leave."""
    deadline = time.monotonic() + 60
    for path, _, _ in folder.walk(top_down=False):
        while path.exists():
            try:
                path.rmdir()
            except OSError as error:
                if error.errno != errno.EBUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.2)
