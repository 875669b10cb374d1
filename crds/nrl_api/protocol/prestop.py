"""How a pod that must leave waits for the run, with no help from the operator or the network.

A process of the run holds a lock for as long as it needs the pod. The pod's preStop hook takes a second lock, which
says that it wants to leave, and then waits for the first. Locks go with their processes, so neither can be stale.
"""

import fcntl
from pathlib import Path
from typing import BinaryIO

_HELD = "held"
_KNOCKING = "knocking"


class PreStopLock:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._hold: BinaryIO | None = None

    def hook(self) -> list[str]:
        """The command. It needs nothing but Python, which every image with Ray has."""
        code = "import fcntl, sys; [fcntl.flock(f, fcntl.LOCK_EX) for f in [open(p, 'ab') for p in sys.argv[1:]]]"
        return ["python", "-I", "-S", "-c", code, str(self.folder / _KNOCKING), str(self.folder / _HELD)]

    def hold(self) -> None:
        """Until this process ends."""
        self._hold = (self.folder / _HELD).open("ab")
        fcntl.flock(self._hold, fcntl.LOCK_SH)

    @property
    def held(self) -> bool:
        return is_locked(self.folder / _HELD, fcntl.LOCK_EX)

    @property
    def termination_requested(self) -> bool:
        return is_locked(self.folder / _KNOCKING)


def is_locked(file: Path, against: int = fcntl.LOCK_SH) -> bool:
    try:
        with file.open("rb") as stream:
            fcntl.flock(stream, against | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
