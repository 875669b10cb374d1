"""Collects the Python stacks of a pod's processes. A signal handler in C writes them, however stuck a process is.

`python -m nrl_pod.stacks FOLDER` prints them.
"""

import faulthandler
import fcntl
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from nrl_api.protocol.prestop import is_locked

_WRITE_SECONDS = 1
_open_files: list[TextIO] = []


def register_process(folder: Path, title: str) -> None:
    """Makes this process write its stacks into the folder, under the title, whenever `collect` signals it."""
    # In append mode, a dump follows the title once `collect` has truncated the one before.
    file = (folder / f"stack-{os.getpid()}").open("a")
    file.truncate(0)
    print(f"==> {title}, process {os.getpid()} on {os.uname().nodename}", file=file, flush=True)
    faulthandler.register(signal.SIGUSR2, file, all_threads=True)
    fcntl.flock(file, fcntl.LOCK_EX)  # Shows that the id is still this process's, and that the signal will not end it.
    _open_files.append(file)


def collect(folder: Path) -> str:
    """Returns the stacks of all live processes that have registered in the folder."""
    with (folder / "stacks.lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        files = [file for file in sorted(folder.glob("stack-*")) if is_locked(file)]
        for file in files:
            os.truncate(file, file.read_bytes().index(b"\n") + 1)
            with suppress(ProcessLookupError):
                os.kill(int(file.name.removeprefix("stack-")), signal.SIGUSR2)
        time.sleep(_WRITE_SECONDS if files else 0)
        dumps = [file.read_text(errors="replace") for file in files]
    return "".join(dump + ("\n" if dump.count("\n") > 1 else "It did not answer\n\n") for dump in dumps)


if __name__ == "__main__":
    sys.stdout.buffer.write(collect(Path(sys.argv[1])).encode())
