"""Starts the two processes, and keeps them apart. It runs from an archive, whose `__main__` calls `main`."""

import ctypes
import json
import os
import signal
import sys
from pathlib import Path

from nrl_pod.grader import solution_process
from nrl_pod.grader.recursion import allow_deep_recursion
from nrl_pod.grader.tests_process import Grader

_PR_SET_DUMPABLE = 4


def main() -> None:
    if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
        sys.exit("the grader cannot make its process private")
    Path(sys.path.pop(0)).unlink()
    allow_deep_recursion()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A KeyboardInterrupt is something that tests could catch.
    solution_reads, tests_write = os.pipe()
    tests_read, solution_writes = os.pipe()
    if os.fork() == 0:
        try:
            os.close(tests_read)
            os.close(tests_write)
            _discard_streams()
            solution_process.serve((solution_reads, solution_writes))
        finally:
            os._exit(1)

    os.close(solution_reads)
    os.close(solution_writes)
    sys.path[:] = filter(_is_read_only, sys.path)
    sys.pycache_prefix = None
    if str(Path(os.__file__).parent) not in sys.path:
        sys.exit("a solution could change Python's own files in this sandbox; use an image where they are read-only")
    task = json.loads(sys.stdin.buffer.read())
    verdict_fd = os.dup(sys.stdout.fileno())
    _discard_streams()
    Grader(task, (tests_read, tests_write), verdict_fd).run()


def _discard_streams() -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(null, stream)
    os.close(null)


def _is_read_only(folder: str) -> bool:
    """Whether this user can neither put a module into the folder, nor replace it, nor give itself the right to."""
    path = Path(folder)
    if not path.is_absolute() or not path.is_dir():
        return False
    return not any(map(_can_change, (path.resolve(), *path.resolve().parents, *path.parents)))


def _can_change(folder: Path) -> bool:
    is_mounted_read_only = os.statvfs(folder).f_flag & os.ST_RDONLY
    return not is_mounted_read_only and (os.access(folder, os.W_OK) or folder.stat().st_uid == os.getuid())
