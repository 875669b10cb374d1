"""The preStop lock, by which a terminating pod waits for the run, without the operator or the network.

A process of the run holds a lock for as long as it needs the pod. The pod's preStop hook takes a second lock, which
requests termination, and then waits for the first. Locks end with their processes, so neither can be stale.
"""

import fcntl
from pathlib import Path
from typing import BinaryIO

# The operator writes these names into pods whose image may be of another version.
_HELD_FILE = "held"
_TERMINATION_FILE = "knocking"


class PreStopLock:
    """The two locks in one pod's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._hold: BinaryIO | None = None

    def hook(self) -> list[str]:
        """Returns the preStop hook's command. It needs nothing but Python, which every image with Ray has."""
        code = "import fcntl, sys; [fcntl.flock(f, fcntl.LOCK_EX) for f in [open(p, 'ab') for p in sys.argv[1:]]]"
        return ["python", "-I", "-S", "-c", code, str(self.folder / _TERMINATION_FILE), str(self.folder / _HELD_FILE)]

    def hold(self) -> None:
        """Keeps the pod from terminating until this process ends."""
        self._hold = (self.folder / _HELD_FILE).open("ab")
        fcntl.flock(self._hold, fcntl.LOCK_SH)

    @property
    def held(self) -> bool:
        """Whether any process still needs the pod."""
        return is_locked(self.folder / _HELD_FILE, fcntl.LOCK_EX)

    @property
    def termination_requested(self) -> bool:
        """Whether the preStop hook is running, and so the pod is about to go."""
        return is_locked(self.folder / _TERMINATION_FILE)


def is_locked(file: Path, against: int = fcntl.LOCK_SH) -> bool:
    """Whether the file has a lock that conflicts with one of the kind `against`."""
    try:
        with file.open("rb") as stream:
            fcntl.flock(stream, against | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
