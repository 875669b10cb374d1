"""Makes a cgroup for each node, which the node sees as its root."""

import errno
import time
from pathlib import Path

from e2e.cluster.shell import ClusterUnavailable

_ROOT = Path("/sys/fs/cgroup")
UNIFIED = (_ROOT / "cgroup.controllers").exists()
_CONTROLLERS = ("cpu", "cpuset", "memory", "pids")


def hierarchies() -> dict[str, Path]:
    """Returns our own cgroup in each hierarchy of cgroup v1, by the controllers of that hierarchy."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {
        controllers: _ROOT / controllers.removeprefix("name=") / own_cgroup.lstrip("/")
        for _, controllers, own_cgroup in lines
        if controllers
    }


def create(name: str) -> list[Path]:
    """Creates a node's cgroup in each hierarchy, and returns their folders."""
    try:
        return (
            [_create_v2(name)] if UNIFIED else [_create_v1(own_cgroup / name) for own_cgroup in hierarchies().values()]
        )
    except OSError as error:
        raise ClusterUnavailable(f"cannot make a cgroup for a node: {error}") from error


def _create_v1(folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    for setting in ("cpuset.cpus", "cpuset.mems"):  # They start empty, and an empty set takes no process.
        if (folder / setting).exists():
            (folder / setting).write_text((folder.parent / setting).read_text())
    return folder


def _create_v2(name: str) -> Path:
    """Creates it below the root and not below us, since a v2 cgroup with processes cannot hand controllers down."""
    (_ROOT / "cgroup.subtree_control").write_text(" ".join(f"+{controller}" for controller in _CONTROLLERS))
    (_ROOT / name).mkdir(exist_ok=True)
    return _ROOT / name


def remove(folder: Path) -> None:
    """Removes a cgroup and those below it, waiting for killed processes to leave."""
    deadline = time.monotonic() + 60
    for path, _, _ in folder.walk(top_down=False):
        while path.exists():
            try:
                path.rmdir()
            except OSError as error:
                if error.errno != errno.EBUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.2)
