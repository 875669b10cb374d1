"""The Python stacks of a pod's processes. A signal handler in C writes them, so a process may be stuck in any way."""

import faulthandler
import fcntl
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from nrl_api.door import is_locked

_WRITE_SECONDS = 1
_open_files: list[TextIO] = []


def enlist(folder: Path, title: str) -> None:
    file = (folder / f"stack-{os.getpid()}").open("w")
    fcntl.flock(file, fcntl.LOCK_EX)  # Shows that the id is still this process's.
    print(f"==> {title}, process {os.getpid()} on {os.uname().nodename}", file=file, flush=True)
    faulthandler.register(signal.SIGUSR2, file, all_threads=True)
    _open_files.append(file)


def collect(folder: Path) -> str:
    files = [file for file in sorted(folder.glob("stack-*")) if is_locked(file)]
    for file in files:
        with suppress(ProcessLookupError):
            os.kill(int(file.name.removeprefix("stack-")), signal.SIGUSR2)
    time.sleep(_WRITE_SECONDS)
    return "".join(file.read_text(errors="replace") + "\n" for file in files)
